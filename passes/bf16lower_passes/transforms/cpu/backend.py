"""What XLA's CPU backend needs, where that depends on its version."""

import math

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node, Place, Value


class Backend:
    """XLA's CPU backend from jaxlib 0.12.1 on. `early_backend.py` has what differs before that."""

    finds_bf16_kernels = True  # For a dot in most forms, and not only a plain one behind `fence`.
    most_pool_overlap = math.inf  # Of windows at one element, in a gradient that is unrolled.

    def weights_in_a_tile(self, weights: int) -> int:
        """How many of so many bf16 weights to widen at a time. Their f32 copy stays in cache."""
        return 2**20

    def fence(self, program: Program, place: Place, value: Value) -> Value:
        """An operand or the result of a plain dot, kept from merging with its neighbours."""
        return value

    def table_once(self, program: Program, place: Place, table: Value) -> Value:
        """`table`, which XLA is not to compute again for each of its users."""
        return program.barrier(place, table)

    def state_once(self, program: Program, place: Place, state: Value) -> Value:
        """Rounded bf16 `state`, which XLA is not to round again for each of its users."""
        return program.barrier(place, state)

    def keep_lookup_narrow(self, program: Program, lookup: Node) -> None:
        """See that XLA makes no f32 copy of the bf16 table that `lookup` reads."""

    def work_around_faults(self, program: Program) -> None:
        """Rewrite whatever else this version would run slowly."""
