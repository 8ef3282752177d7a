"""What a job hands back, and where it writes its messages."""

import sys
from dataclasses import dataclass

READING = "reading the input"


@dataclass(frozen=True)
class JobResult:
    """Whether a job succeeded, and what it has to write."""

    ok: bool
    output: bytes | None = None  # For -o: the IR or the report.
    table: str = ""  # For standard output: what --check measured.


class Console:
    """Where a job writes its messages, and says what it is doing."""

    def log(self, text: str) -> None:
        sys.stderr.write(text)

    def begin(self, activity: str) -> None:
        self.activity = activity
