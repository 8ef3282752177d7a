"""Next to the edge of a function's domain, a rounding error is magnified, or makes a NaN."""

from collections.abc import Iterator

from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import SUMS_OF_TWO, Role
from bf16lower_passes.ir.walks import upstream
from bf16lower_passes.sensitivity.rule import Facts, Need, Rule

_EDGE_AT_ONE = frozenset({"chlo.acos", "chlo.asin", "chlo.atanh", "chlo.acosh"})
_EDGE_AT_ZERO = frozenset({"sqrt", "rsqrt", "log"})


def ops_near_an_edge(facts: Facts) -> Iterator[Node]:
    program, arithmetic = facts.program, facts.arithmetic
    near_zero = []
    for node in program.with_role(Role.FUNCTION, Role.EXPONENTIAL, Role.ARITHMETIC):
        is_log_of_rest = node.name == "log_plus_one" and arithmetic.term(node.inputs[0]).sign < 0
        if is_log_of_rest or node.name in _EDGE_AT_ONE:
            yield node
        elif node.name == "divide" and node.output.is_float:
            near_zero.append(node.inputs[1])
        elif node.name in _EDGE_AT_ZERO or _is_root_or_reciprocal(node, facts):
            near_zero.append(node.inputs[0])

    def keeps_small(node: Node, value: Value) -> bool:
        return node.name == "abs" or arithmetic.only_scales(node, value)

    sums = {v.producer for v in upstream(near_zero, keeps_small) if v.producer.name in SUMS_OF_TWO}
    differences = (node for node in sums if _is_difference_from_constant(node, facts))
    yield from sorted(differences, key=lambda node: node.order)


def _is_root_or_reciprocal(node: Node, facts: Facts) -> bool:
    return node.name == "power" and facts.program.scalars.known.get(node.inputs[1], 1) < 1


def _is_difference_from_constant(node: Node, facts: Facts) -> bool:
    scalars, terms = facts.program.scalars, facts.arithmetic.terms(node)
    for side, constant in enumerate(node.inputs):
        is_constant = constant in scalars.uniform and constant not in scalars.reduced
        if not is_constant or node.inputs[1 - side] in scalars.known:
            continue
        sign: float = terms[side].sign
        if constant in scalars.known:
            sign = scalars.known[constant] * (-1 if side and node.name == "subtract" else 1)
        if sign * terms[1 - side].sign < 0:
            return True
    return False


RULES = [
    Rule(
        "domain",
        "may lie next to the edge of a function's domain, as in sqrt(1 - x) or acos(x)",
        Need.EXACT_INPUTS,
        ops_near_an_edge,
    )
]
