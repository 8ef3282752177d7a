"""How hard to compile a program that runs only once."""

from collections import Counter
from typing import Any

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Block
from bf16lower_passes.ir.op_table import MOVEMENT, Role

# LLVM's optimizations take about 2 ms for an op, and save about 1 ns for an element. A large
# matmul calls a library, and gains nothing from them.
_MOST_ELEMENTS_FOR_AN_OP = 2**20
_FREE = MOVEMENT | {Role.CONSTANT}


def options_for_one_run(program: Program, platform: str) -> dict[str, Any] | None:
    """Compiler options that leave out the optimizations which one run would not repay."""
    if platform != "cpu":
        return None
    ops = [node for node in program.in_order() if node.outputs and node.role not in _FREE]
    elements: Counter[Block] = Counter()
    for node in ops:
        elements[node.block] += max(value.size for value in (*node.inputs, *node.outputs))
    total = 0
    for block, count in elements.items():
        trips, is_guess = program.scalars.trips(block)
        if is_guess:
            return None
        total += trips * count
    is_light = total <= _MOST_ELEMENTS_FOR_AN_OP * len(ops)
    return {"xla_backend_optimization_level": 0} if is_light else None
