"""Who hears of the reports that lowering makes. Nothing here imports JAX."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from bf16lower._lowering.fallback import STAGE
from bf16lower._lowering.marks import Mark
from bf16lower._warnings import warn
from bf16lower_passes.decisions import OVER_BUDGET, Decision, whereabouts
from bf16lower_passes.report import Report

# Each is told of every function that is lowered, in any thread, and of the report it outdates.
report_listeners: list[Callable[[Report, Report | None], None]] = []
_collected: contextvars.ContextVar[list[Report] | None] = contextvars.ContextVar("", default=None)
_is_quiet = contextvars.ContextVar("", default=False)


@contextlib.contextmanager
def collecting_reports() -> Iterator[list[Report]]:
    """Collect a report for each function that this thread lowers, the outermost last."""
    reports: list[Report] = []
    token = _collected.set(reports)
    try:
        yield reports
    finally:
        _collected.reset(token)


def collect(report: Report) -> None:
    if (collected := _collected.get()) is not None:
        collected.append(report)


def announce(report: Report, replaces: Report | None = None) -> None:
    for listen in report_listeners:
        listen(report, replaces)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """What this block lowers is not about to be called, so nobody is warned or told of it."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def publish(mark: Mark, report: Report, is_whole: bool) -> None:
    """Announce a report and raise its warnings, once each. `is_whole` says that the function is
    just what the user decorated, so that a `keep` which matches nothing in it is a mistake."""
    if _is_quiet.get() or id(report) in mark.published:
        return
    mark.published[id(report)] = report
    announce(report)
    alike: dict[str, list[Decision]] = {}
    for each in report.decisions:
        is_wanted = mark.settings.policy.check != "off" or each.code == OVER_BUDGET
        is_doubt = is_wanted and each.action == "warning" and each.stage != STAGE
        if is_doubt and (is_whole or not each.code.startswith("unmatched")):
            alike.setdefault(each.code, []).append(each)
    for code, (first, *others) in alike.items():
        if code not in mark.warned:
            mark.warned.add(code)
            subject = ", ".join(filter(None, (report.name, first.path, whereabouts(first))))
            more = f" (and {len(others)} more)" if others else ""
            warn(f"In {subject}{more}: {first.reason}; {first.remedy}.")
