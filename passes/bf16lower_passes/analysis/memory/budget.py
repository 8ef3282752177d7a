"""Whether a program has room to spare, and if not, which of its values are worth breaking up."""

import functools
import math

from bf16lower_passes.analysis.memory.liveness import Liveness, Sizes
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.budgets import Budget
from bf16lower_passes.ir.nodes import Value
from bf16lower_passes.ir.op_table import element_bytes
from bf16lower_passes.targets import Target

FITTED = "bf16lower.fitted"  # On a module: the budget for which all has been done that can be.
# What recomputation can make of the peak, and how many arrays of a layer are then alive at once.
_BEST_SHARE, _WORKING_ARRAYS = 1 / 16, 8
_NEGLIGIBLE_SHARE = 1 / 256
_SMALLEST_BYTES = 2**16
_SLACK, _SLACK_BYTES = 1.1, 2**23  # Less than this may be the error of the estimates.


class MemoryBudget:
    """The program as a pass found it. Ask before editing; with no budget, most answers are free."""

    def __init__(self, program: Program, target: Target, budget: Budget) -> None:
        self._program, self._target, self._budget = program, target, budget
        marks = program.module.operation.attributes
        is_done = FITTED in marks and marks[FITTED].value == str(budget)
        self.is_short = budget not in ("auto", "off") and not is_done and self.peak > self.allowed

    @functools.cached_property
    def peak(self) -> int:
        return self._liveness.temporaries

    @functools.cached_property
    def allowed(self) -> float:
        """The bytes that the budget leaves for temporaries."""
        if isinstance(self._budget, int):
            return max(self._budget - self._liveness.arguments, 0)
        return 0 if self._budget == "min" else math.inf

    @property
    def is_tight(self) -> bool:
        """Whether it is short of room, or now needs more than it did as written."""
        written = _SLACK * self._program.temporaries_as_written + _SLACK_BYTES
        return self.is_short or (self._budget != "off" and self.peak > written)

    @property
    def goal(self) -> float:
        """For a tight program. With no budget, take all that is to be had without more matmuls."""
        return self.allowed if self.is_short else 0

    @property
    def largest_array(self) -> float:
        """The size that an array should not exceed, even if it is soon gone."""
        if not self.is_short:
            return math.inf
        return max(self.allowed, _BEST_SHARE * self.peak) / _WORKING_ARRAYS

    @property
    def worth_a_third_run(self) -> float:
        """The bytes that it must save to compute an op a third time, if no budget is then met."""
        written = self._program.temporaries_as_written
        return max(self.peak / 2, _BEST_SHARE * written if written < math.inf else 0)

    def may_be_crowded_by(self, value: Value, large: int) -> bool:
        """A quick test, which needs no estimate."""
        return self.is_short or value.size >= large

    def is_crowded_by(self, value: Value, large: int, layers: int = 1) -> bool:
        """Whether doing without `value` in f32, in each of so many layers, is worth some time.

        With room to spare, that takes `large` elements on a device.
        """
        if not self.may_be_crowded_by(value, large):
            return False
        elements = self._program.analysis(Sizes).of(value) // element_bytes(value.dtype)
        if not self.is_short:
            return elements >= large
        return 4 * elements >= max(_SMALLEST_BYTES, _NEGLIGIBLE_SHARE * self.peak / layers)

    @functools.cached_property
    def _liveness(self) -> Liveness:
        return self._program.analysis(Liveness, self._target)
