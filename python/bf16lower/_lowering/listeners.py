"""Who hears of the reports that lowering makes. Nothing here imports JAX."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence

from bf16lower_passes.report import Report

# Each is told of every function that is lowered, in any thread.
report_listeners: list[Callable[[Report], None]] = []
_collected: contextvars.ContextVar[list[Report] | None] = contextvars.ContextVar("", default=None)


@contextlib.contextmanager
def collecting_reports() -> Iterator[list[Report]]:
    """Collect a report for each function that this thread lowers, the outermost last."""
    reports: list[Report] = []
    token = _collected.set(reports)
    try:
        yield reports
    finally:
        _collected.reset(token)


def collect(reports: Sequence[Report]) -> None:
    if (collected := _collected.get()) is not None:
        collected += reports


def announce(report: Report) -> None:
    for listen in report_listeners:
        listen(report)
