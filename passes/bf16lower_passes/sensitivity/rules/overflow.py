"""A finite mask, such as f32's lowest value, rounds to an infinity."""

from bf16lower_passes.analysis.masks import huge_constants
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import PLAIN
from bf16lower_passes.ir.walks import with_roles
from bf16lower_passes.sensitivity.rule import Facts, Need, Rule


def constants(facts: Facts) -> list[Node]:
    return huge_constants(facts.program, facts.format.largest)


# A matmul may read such a value, since the cast of its operand saturates a mask.
RULES = [
    Rule(
        "overflow",
        "may hold a constant that is too large for {dtype}",
        Need.WIDE_RESULTS,
        constants,
        through=with_roles(PLAIN),
        in_16_bits="leave",
        remedy="use a smaller constant",
    )
]
