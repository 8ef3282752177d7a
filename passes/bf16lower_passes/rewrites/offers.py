"""The one interface of kernels. A kernel is one way to compute a region on a target.

Given a region, a kernel makes an `Offer`, declines with a `Reason`, or returns None if the region
is not of its kind. A pass takes the cheapest offer that passes its trial.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.ir.nodes import Node

Region = TypeVar("Region")


@dataclass(frozen=True)
class Offer:
    """What a kernel would cost, and how to put it in the region's place."""

    cost: float  # An estimate of time, in a unit that the kernels of one pass share.
    emit: Callable[[], None] = lambda: None  # By default, the region stays as it is written.
    reason: Reason | None = None  # For the report, if it changes anything.
    trial: Callable[[], Reason | None] = lambda: None  # Why it cannot be trusted, if so.


Kernel = Callable[[Region], Offer | Reason | None]


def best_offer(region: Region, kernels: Iterable[Kernel[Region]]) -> tuple[Offer, list[Reason]]:
    """With the refusals. Of offers that cost the same, the first wins. Only a winner is tried."""
    answers = [kernel(region) for kernel in kernels]
    refusals = [answer for answer in answers if isinstance(answer, Reason)]
    for offer in sorted((a for a in answers if isinstance(a, Offer)), key=lambda a: a.cost):
        if (fault := offer.trial()) is None:
            return offer, refusals
        refusals.append(fault)
    return Offer(0), refusals


def take_best_offer(
    program: Program, node: Node, region: Region, kernels: Iterable[Kernel[Region]]
) -> None:
    """Emit the best kernel for `region`. The choice and each refusal are recorded at `node`."""
    best, refusals = best_offer(region, kernels)
    for refusal in dict.fromkeys(refusals):
        program.record("kept", node, refusal)
    if best.reason is not None:
        program.record("rewritten", node, best.reason)
    best.emit()
