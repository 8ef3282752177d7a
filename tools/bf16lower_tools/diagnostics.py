"""Messages in the form `file:line:col: error: text`."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Sequence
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


# `--verify-diagnostics`: match diagnostics with comments like `expected-error @+1 {{text}}`.

_EXPECTED = re.compile(
    r"expected-(error|warning|note|remark)(-re)? *(?:@([+-]\d+|above|below|unknown))? *\{\{(.*)\}\}"
)


@dataclass(frozen=True)
class _Expectation:
    severity: str
    text: str
    pattern: re.Pattern[str]
    line: int | None  # Of the diagnostic; None for any.
    written_at: tuple[int, int]

    def matches(self, diagnostic: Diagnostic) -> bool:
        # A refusal of the module as a whole has no line, so it may be expected on any.
        is_in_place = self.line is None or diagnostic.line in (0, self.line)
        is_alike = self.severity == diagnostic.severity and self.pattern.search(diagnostic.message)
        return is_in_place and bool(is_alike)


def mismatches(text: str, diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    """An error for each diagnostic that was not expected, and each expectation that was not met."""
    expectations = list(_expectations(text.split("\n")))
    errors = []
    for seen in diagnostics:
        if not any(expected.matches(seen) for expected in expectations):
            message = f"unexpected {seen.severity}: {seen.message}"
            errors.append(Diagnostic("error", message, seen.file, seen.line, seen.column))
    for expected in expectations:
        if not any(map(expected.matches, diagnostics)):
            message = f'expected {expected.severity} "{expected.text}" was not produced'
            errors.append(Diagnostic("error", message, "", *expected.written_at))
    return errors


def _expectations(lines: list[str]) -> Iterator[_Expectation]:
    found = {n: match for n, line in enumerate(lines, 1) if (match := _EXPECTED.search(line))}
    for number, match in found.items():
        severity, is_regex, place, text = match.groups()
        line = number
        if place in ("above", "below"):
            while line in found:
                line += 1 if place == "below" else -1
        elif place and place != "unknown":
            line += int(place)
        written_at = (number, match.start() + 1)
        # In the -re form, only what stands in inner double braces is a regular expression.
        parts = re.split(r"\{\{(.*?)\}\}", text) if is_regex else [text]
        pieces = (f"(?:{part})" if i % 2 else re.escape(part) for i, part in enumerate(parts))
        try:
            pattern = re.compile("".join(pieces))
        except re.error as error:
            message = f"this regular expression is invalid ({error}); correct it."
            raise ToolError(message, "", *written_at) from None
        yield _Expectation(
            severity, text, pattern, None if place == "unknown" else line, written_at
        )


# What a job hands back, and where it writes its messages.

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
