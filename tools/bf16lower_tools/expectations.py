"""`--verify-diagnostics`: match diagnostics with comments like `expected-error @+1 {{text}}`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bf16lower_tools.diagnostics import Diagnostic, ToolError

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
