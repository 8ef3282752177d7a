"""Gradients, and the changes in what they update. Rounding moves these far, and mostly harmlessly.

docs/check.md gives the ordinary errors beside each limit.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from bf16lower_passes.analysis.results import ResultKind
from bf16lower_passes.judging.gaps import Gaps, inner, squares
from bf16lower_passes.judging.verdicts import Finding, percent, ratio

_LEAST_COSINE = 0.5
# These are multiples of the tolerance. Each ReLU that rounding switches adds to a leaf's error.
_SIZE, _LEAF, _LEAF_AFTER_FLIPS = 5, 2, 6
_FAR_WORSE = 20  # As a multiple of an ordinary leaf's error.
_ZERO_LEAF = 0.1  # Of an ordinary leaf's elements. Some gradients are truly zero.
_FEWEST_ELEMENTS = 16  # A few sums may all cancel by chance.


@dataclass(frozen=True)
class Step:
    """The sums over one leaf. All but the first are of squares or products."""

    size: int
    true: float
    gap: float
    alignment: float  # Of the gap with the true step.
    kind: ResultKind

    @classmethod
    def of(cls, gaps: Gaps) -> "Step":
        kind, olds = gaps.expected.kind, gaps.expected.olds
        true, gap = gaps.change_from(olds[0]) if olds else gaps.exact, gaps.step_gap
        return cls(true.size, squares(true), squares(gap), inner(gap, true), kind)


def findings_of_steps(
    steps: Mapping[int, Step], floors: Mapping[int, float], tolerance: float
) -> Iterator[tuple[int, Finding]]:
    """Each with the number of the result that answers for it. An error under a leaf's floor is
    harmless, however small its step has become."""
    if not steps:
        return
    # What the floors add is a step that is exactly right.
    true = sum(max(step.true, floors[n] ** 2) for n, step in steps.items())
    along = true + sum(step.alignment for step in steps.values())
    got = max(2 * along - true + sum(step.gap for step in steps.values()), 0)
    worst = max(steps, key=lambda number: steps[number].gap)
    cosine = along / math.sqrt(got) / math.sqrt(true) if got and true else float(got == true)
    verb = (
        "is updated in another direction" if steps[worst].kind.arguments else "points another way"
    )
    fault = f"{verb} than in f32 (their cosine is {cosine:.2f})"
    yield worst, Finding((1 - cosine) / (1 - _LEAST_COSINE), "direction", fault)
    if got and true:
        # Noise alone adds to the length, or takes from the projection, and does not do both.
        size = float(np.median([1, math.sqrt(got / true), along / true]))
        subject = (
            "is updated by" if steps[worst].kind.arguments else "points the right way, but has"
        )
        fault = f"{subject} {size:.2g} times the size that f32 gives"
        excess = (ratio(max(size, 1), min(max(size, 0), 1)) - 1) / (_SIZE * tolerance)
        yield worst, Finding(excess, "size", fault)
    yield from _leaves(steps, floors, tolerance)


def leaf_errors(steps: Mapping[int, Step], floors: Mapping[int, float]) -> dict[int, float]:
    """The relative error of each leaf that is linear in a gradient."""
    leaves = {n: s for n, s in steps.items() if s.kind.is_linear and s.size >= _FEWEST_ELEMENTS}
    moving = [step.true / step.size for step in leaves.values() if step.true]
    least = _ZERO_LEAF**2 * float(np.quantile(moving or [0], 0.75, method="higher"))
    return {
        n: math.sqrt(ratio(step.gap, max(step.true, floors[n] ** 2, least * step.size)))
        for n, step in leaves.items()
    }


def _leaves(
    steps: Mapping[int, Step], floors: Mapping[int, float], tolerance: float
) -> Iterator[tuple[int, Finding]]:
    errors = leaf_errors(steps, floors)
    own = [math.sqrt(steps[n].gap / steps[n].true) for n in errors if steps[n].true]
    if len(own) < 2:
        return
    ordinary = float(np.quantile(own, 0.25, method="lower"))
    for number, error in errors.items():
        step = steps[number]
        allowed = (_LEAF_AFTER_FLIPS if step.kind.may_flip else _LEAF) * tolerance
        what = "has an update that is" if step.kind.arguments else "is a gradient that is"
        off = percent(math.sqrt(ratio(step.gap, step.true)))
        fault = f"{what} {off} off, where others are {percent(ordinary)} off"
        yield number, Finding(error / max(allowed, _FAR_WORSE * ordinary), "leaf", fault)
