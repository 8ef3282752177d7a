"""Gather the reports of a run, and say at its end what changed."""

import contextlib
import json
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from bf16lower._lowering.listeners import report_listeners
from bf16lower_passes.decisions import PACED, RECOMPUTED
from bf16lower_passes.files import write_atomically
from bf16lower_passes.report import Report
from bf16lower_passes.report.html import render_page
from bf16lower_passes.report.memory import sizes
from bf16lower_passes.report.summary import CHANGES, counted, grouped, headline, why_unchanged

REPORT_SUFFIXES = (".html", ".htm", ".json", ".txt")
_FITTING = (PACED, RECOMPUTED)
_MOST_FUNCTIONS = 20
_MOST_WARNINGS = 3  # For each function.


class Summary:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._reports: list[Report] = []
        self._process = os.getpid()
        self._scope = contextlib.ExitStack()

    def start(self) -> None:
        from bf16lower._driver.everywhere import everywhere

        report_listeners.append(self._hear)
        self._scope.enter_context(everywhere())

    def _hear(self, report: Report, outdated: Report | None) -> None:
        if outdated is not None:
            self._reports = [each for each in self._reports if each is not outdated]
        self._reports.append(report)

    def finish(self) -> None:
        if os.getpid() != self._process:  # A child that the program forked.
            return
        reports = list(dict.fromkeys(self._reports))
        lines = summary_lines(reports)
        if self._path is not None:
            try:
                write_atomically(self._path, _document(reports, self._path.suffix.lower()))
                lines.append(f"The full reports are in {self._path}.")
            except OSError as error:
                remedy = "give --report another file"
                lines.append(f"Cannot write {self._path} ({error.strerror}); {remedy}.")
        with contextlib.suppress(OSError, ValueError):  # The program may have closed them.
            sys.stdout.flush()
        with contextlib.suppress(OSError, ValueError):
            print(*lines, sep="\n", file=sys.stderr)


def summary_lines(reports: Sequence[Report]) -> list[str]:
    """One line for each function that changed or has a warning, the heaviest first."""
    if not reports:
        return ["bf16lower: the program compiled no jitted function, so nothing changed."]
    by_name: defaultdict[str, list[Report]] = defaultdict(list)
    for report in sorted(reports, key=_weight, reverse=True):
        by_name[report.name].append(report)
    changed = {name for name, group in by_name.items() if any(map(_has_changed, group))}
    lines = [f"bf16lower: {len(changed)} of {counted(len(by_name), 'jitted function')} changed."]
    warnings = {name: _warnings(group) for name, group in by_name.items()}
    shown = [name for name in by_name if name in changed or warnings[name]]
    shown.sort(key=lambda name: not warnings[name])
    for name in shown[:_MOST_FUNCTIONS]:
        lines.append(f"  {name}: {_changes(by_name[name][0])}")
        lines += [f"    warning: {text}" for text in warnings[name][:_MOST_WARNINGS]]
        if (more := len(warnings[name]) - _MOST_WARNINGS) > 0:
            lines.append(f"    and {counted(more, 'more warning')}: see --report")
    if len(shown) > _MOST_FUNCTIONS:
        lines.append(f"  and {len(shown) - _MOST_FUNCTIONS} more: see --report")
    heaviest = max(reports, key=lambda report: _weight(report)[1])
    if heaviest.name not in changed and _weight(heaviest)[1]:
        lines.append(f"  {heaviest.name} runs unchanged: {why_unchanged(heaviest.decisions)}.")
    return lines


def _has_changed(report: Report) -> bool:
    return any(decision.action in CHANGES for decision in report.decisions)


def _weight(report: Report) -> tuple[bool, int]:
    return _has_changed(report), sum(decision.flops for decision in report.decisions)


def _changes(report: Report) -> str:
    figures = [
        f"{label} {value}"
        for label, value, _ in headline(report.decisions)
        if value not in ("none", "0%")
    ]
    if (memory := report.memory) and any(each.code in _FITTING for each in report.decisions):
        figures.append(sizes(memory).partition(",")[0])
    if not _has_changed(report):
        return "unchanged"
    return ", ".join(figures) or "the same maths, in a faster or smaller form"


def _warnings(reports: Sequence[Report]) -> list[str]:
    found = dict.fromkeys(d for r in reports for d in r.decisions if d.action == "warning")
    texts = []
    for group in grouped(found):
        place = f"{group.place[0]}:{group.place[1]}" if group.place else ""
        where = " in ".join(filter(None, (place, group.layer)))
        parts = filter(None, (where, group.folded("path"), group.folded("reason")))
        texts.append("; ".join(filter(None, (": ".join(parts), group.folded("remedy")))))
    return texts


def _document(reports: Sequence[Report], suffix: str) -> bytes:
    if suffix == ".json":  # A list of reports, each in the versioned format.
        text = json.dumps([json.loads(report.to_json()) for report in reports], indent=2)
    elif suffix == ".txt":
        text = "\n\n".join(report.to_text(full=True) for report in reports)
    else:
        text = render_page(os.path.basename(sys.argv[0]), reports)
    return (text + "\n").encode(errors="backslashreplace")
