"""The kernels behind custom calls that work only on a machine like this one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from bf16lower_passes.decisions import NATIVE, ONEDNN, Decision
from bf16lower_passes.rewrites import onednn


@dataclass(frozen=True)
class Library:
    """All that the driver knows of one. Its forms, their costs and their trials are `Offer`s."""

    code: str  # Of the decision that records a call of it.
    # Whether another process can load an executable that calls it.
    can_be_saved: Callable[[], bool]


_LIBRARIES = Library(ONEDNN, onednn.can_be_saved), Library(NATIVE, lambda: False)


def libraries_called(decisions: Iterable[Decision]) -> list[Library]:
    codes = {decision.code for decision in decisions}
    return [library for library in _LIBRARIES if library.code in codes]
