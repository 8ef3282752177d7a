"""Which values would overflow a narrower format, as far as the program's constants tell."""

import math

import numpy as np

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.constants import f32_table
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import Role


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
