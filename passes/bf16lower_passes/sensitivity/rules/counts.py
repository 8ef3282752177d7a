"""A float that is computed from whole numbers alone is a count, and must stay one."""

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import COLLECTIVES, PLAIN, Role
from bf16lower_passes.ir.semantics import f32_table, has_fractions
from bf16lower_passes.ir.walks import downstream, with_roles
from bf16lower_passes.sensitivity.rule import Facts, Need, Rule

_MAKES_WHOLE = frozenset(
    {"floor", "ceil", "round_nearest_even", "round_nearest_afz", "sign", "iota", "dynamic_iota"}
)
_KEEPS_WHOLE = (
    PLAIN | COLLECTIVES | {Role.SUM, Role.EXTREME, Role.SCATTER_ADD, Role.CONTRACTION, Role.BUFFER}
)


def counting_ops(facts: Facts) -> list[Node]:
    program = facts.program
    floats = [value for value in program.values.values() if value.is_float]
    sources = [value for value in floats if _makes_fractions(program, value.producer)]
    maybe_non_integer = downstream(sources, lambda node, _: node.name not in _MAKES_WHOLE)
    return [value.producer for value in floats if value not in maybe_non_integer]


def _makes_fractions(program: Program, node: Node) -> bool:
    if node.role is Role.CONSTANT:
        if (number := program.scalars.known.get(node.output)) is not None:
            return not number.is_integer()
        return (table := f32_table(node)) is None or has_fractions(table)
    if node.name in _MAKES_WHOLE or node.name == "abs":
        return False
    return node.role not in _KEEPS_WHOLE or node.name == "divide"


# A one-hot or a mask is a count too, so 16-bit code is not widened for it.
RULES = [
    Rule(
        "counts",
        "holds counts, which {dtype} cannot tell apart",
        Need.WIDE_RESULTS,
        counting_ops,
        through=with_roles(()),
        in_16_bits="leave",
    )
]
