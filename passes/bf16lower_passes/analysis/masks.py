"""Which values hold a mask: a huge constant that stands for "never", and is no measurement.

A cast of such a value saturates. Any other value overflows, so that a test for infinities sees it.
"""

from __future__ import annotations

import math

import numpy as np

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir import locations
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import PLAIN, Role
from bf16lower_passes.ir.semantics import f32_table
from bf16lower_passes.ir.walks import downstream, origin, other_input, results_of

_VIEWS = (Role.LAYOUT, Role.EXTRACT, Role.CAST)
# No loss scale comes near this, so whatever is done with such a constant, it is a mask.
_ONLY_MASKS = 2.0**100


def masked_values(program: Program, limit: float) -> set[Value]:
    """The values that may hold a mask past `limit`."""
    scalars = program.scalars

    def is_zero_or_one(value: Value) -> bool:
        source = origin(value, _VIEWS)
        is_complement = source.producer.name == "subtract" and (
            scalars.known.get(source.producer.inputs[0]) == 1
        )
        return is_complement or not source.is_float

    def keeps_mask(node: Node, value: Value) -> bool:
        if node.role not in PLAIN or locations.is_backward(node.op.location):
            return False
        if node.name not in ("multiply", "divide"):
            return True
        factor = other_input(node, value)
        return factor in scalars.uniform or is_zero_or_one(factor)

    masked = downstream(results_of(huge_constants(program, limit)), keeps_mask) - scalars.uniform
    extreme = results_of(huge_constants(program, max(limit, _ONLY_MASKS)))
    return masked | downstream(extreme, lambda node, _: node.role in PLAIN)


# Which values would overflow a narrower format, as far as the program's constants tell.


def huge_constants(program: Program, limit: float) -> list[Node]:
    """The constants that hold a finite number past `limit`, such as a mask."""
    known = program.scalars.known

    def is_huge(constant: Node) -> bool:
        table = f32_table(constant)
        if table is None:
            return limit < abs(known.get(constant.output, 0)) < math.inf
        outside = table[(table > limit) | (table < -limit)]
        return bool(np.isfinite(outside).any())

    return list(filter(is_huge, program.with_role(Role.CONSTANT)))
