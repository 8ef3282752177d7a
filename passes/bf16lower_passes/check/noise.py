"""Tell a training step's harmless error from a harmful one, over a few successive calls.

A gradient is already noisy. An error does no harm if it is no larger than the difference between
two batches' gradients, and if successive errors do not point the same way, and so do not add up.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum, auto

import numpy as np

from bf16lower_passes.check.gaps import Digest, inner, ratio, squares
from bf16lower_passes.check.judge import Judge

MOST_CALLS = 4
_MOST_COSINE = 0.3  # Of successive errors. Ordinary ones have a tenth of that.
_CLEARLY = 2.5  # An error of so many times the gradient, or the difference, needs no further call.


class TrialOutcome(Enum):
    """What a trial has shown so far."""

    NOISE = auto()
    HARM = auto()
    UNDECIDED = auto()


class NoiseTrial:
    """Follows one function's checks, from one that looks wrong by its gradient alone."""

    def __init__(self) -> None:
        self._calls = 0
        self._last: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        # For each leaf, over the pairs of calls: the errors' mean square, their product, the square
        # of the steps' difference, and the elements.
        self._sums: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(4))
        self._is_always_scaled = True

    def add(self, judge: Judge, results: Sequence[Digest]) -> TrialOutcome:
        """Take in a call whose gradient looks wrong."""
        steps, last = judge.steps(results), self._last
        self._last, self._calls = steps, self._calls + 1
        for path, (true, gap) in steps.items():
            if path in last and last[path][0].shape == true.shape:
                old_true, old_gap = last[path]
                mean = (squares(gap) + squares(old_gap)) / 2
                self._sums[path] += mean, inner(gap, old_gap), squares(true - old_true), true.size
        wrong = [
            (v.path, f.name) for v in judge.counted(results) for f in v.findings if f.excess > 1
        ]
        # A step of half the size errs in a new direction with each batch, and is no noise.
        self._is_always_scaled &= any(name == "size" for _, name in wrong)
        leaves = ([path] for path, name in wrong if name == "leaf")
        excess = max(map(self._excess, (steps, *leaves))) if self._sums else math.nan
        if excess <= 1 and not self._is_always_scaled:
            return TrialOutcome.NOISE
        size, error = (sum(squares(step[side]) for step in steps.values()) for side in (0, 1))
        is_clear = excess > _CLEARLY or error > _CLEARLY**2 * size
        return (
            TrialOutcome.HARM if is_clear or self._calls >= MOST_CALLS else TrialOutcome.UNDECIDED
        )

    def _excess(self, paths: Iterable[str]) -> float:
        """The larger of the errors' size and their likeness, as a multiple of what is noise."""
        error, product, difference, count = sum((self._sums[path] for path in paths), np.zeros(4))
        chance = 2 / math.sqrt(max(count, 1))
        likeness = product / error / (_MOST_COSINE + chance) if error else 0
        return max(math.sqrt(ratio(error, difference)), float(likeness))
