"""The kernels behind custom calls that work only on a machine like this one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import ONEDNN, Decision, Reason
from bf16lower_passes.rewrites import onednn


@dataclass(frozen=True)
class Library:
    """All that the rest of the code knows of one. Its forms and their costs are `Offer`s."""

    code: str  # Of the decision that records a call of it.
    obstacle: Callable[..., Reason | None]  # To calling it for an op, as told without a trial.
    lack: Callable[[Program, str], Reason | None]  # Why its trial fails for a dtype, if it does.
    can_be_saved: Callable[[], bool]  # Whether an executable that calls it can be serialized.


CONVOLUTIONS = Library(ONEDNN, onednn.obstacle, onednn.lack, onednn.can_be_saved)
_LIBRARIES = (CONVOLUTIONS,)


def libraries_called(decisions: Iterable[Decision]) -> list[Library]:
    codes = {decision.code for decision in decisions}
    return [library for library in _LIBRARIES if library.code in codes]
