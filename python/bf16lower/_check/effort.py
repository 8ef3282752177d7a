"""How long a program may take to run, and how hard to compile one that seldom runs."""

import os
from collections import Counter
from typing import Any

from bf16lower._check.devices import Devices
from bf16lower_passes.analysis.memory import Work
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Block
from bf16lower_passes.ir.op_table import MOVEMENT, Role

# LLVM's optimizations take about 2 ms for an op, and save about 1 ns for an element. A large
# matmul calls a library, and gains nothing from them.
_MOST_ELEMENTS_FOR_AN_OP = 2**20
_FREE = MOVEMENT | {Role.CONSTANT}
# In f32: the FLOPs that a core or a device does in a second, and the seconds that any op takes.
_CORE, _ACCELERATOR = (5e10, 1e-8), (2e13, 1e-6)


def estimated_seconds(program: Program, devices: Devices) -> tuple[float, bool]:
    """Within a factor of ten or so; and whether a loop of matmuls may run any number of times."""
    is_cpu, work = devices.platform == "cpu", Work(program)
    rate, overhead = _CORE if is_cpu else _ACCELERATOR
    rate *= (os.cpu_count() or 1) if is_cpu else devices.count
    ops = [node for node in program.in_order() if node.role not in _FREE and not node.regions]
    seconds = sum(work.runs(node.block) * (work.time(node) / rate + overhead) for node in ops)
    blocks = {node.block for node in program.with_role(Role.CONTRACTION)}
    return seconds, any(program.scalars.trips(block)[1] for block in blocks)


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
