"""Messages in the form `file:line:col: error: text`."""

import re
from dataclasses import dataclass
from typing import Literal

PROGRAM = "bf16-opt"
MAX_MESSAGE_CHARS = 400

Severity = Literal["error", "warning", "note", "remark"]


@dataclass(frozen=True)
class Diagnostic:
    """One message, with the place in the input that it is about."""

    severity: Severity
    message: str
    file: str = ""  # Empty where it is about the input as a whole, or the command line.
    line: int = 0
    column: int = 0

    def render(self, default_file: str = PROGRAM) -> str:
        place = self.file or default_file
        if self.line:
            place += f":{self.line}:{self.column}"
        text = f"{place}: {self.severity}: {self.message}"
        # A message may quote a damaged file, whose bytes must not steer the terminal.
        return "".join(char if char.isprintable() else "?" for char in text) + "\n"


class ToolError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""

    def __init__(self, message: str, file: str = "", line: int = 0, column: int = 0) -> None:
        super().__init__(message)
        self.diagnostic = Diagnostic("error", message, file, line, column)


def gist(cause: object) -> str:
    """What another library's error says, as one short clause."""
    lines = str(cause).strip().splitlines() or [type(cause).__name__]
    first = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    first = re.sub(r"^[A-Z_]{7,}: |RET_CHECK failure \(\S+\) ", "", first).rstrip(". ")
    return first if len(first) <= MAX_MESSAGE_CHARS else first[:MAX_MESSAGE_CHARS] + "..."


def position(text: str, offset: int) -> tuple[int, int]:
    """The line and column of a character."""
    return text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
