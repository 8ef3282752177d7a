"""A difference may be far smaller than its sides, and so than their rounding errors."""

from collections.abc import Iterator

from bf16lower_passes.analysis.arithmetic import Term
from bf16lower_passes.analysis.cancellation import (
    Cancellations,
    determinants,
    explained_squares,
    makes_entries,
)
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import (
    SUMS_OF_TWO,
    Role,
)
from bf16lower_passes.ir.walks import (
    carries_errors,
    downstream,
    results_of,
    upstream,
)
from bf16lower_passes.sensitivity.rule import Facts, Need, Rule

# A term of a sum: its sign, and whether it is computed from a product.
_Kind = tuple[int, bool]
_MEANS = frozenset({Role.SUM, Role.COLLECTIVE_SUM})
_TOTALS = _MEANS | {Role.CONTRACTION, Role.SCATTER_ADD}


def differences_of_squares(facts: Facts) -> list[Node]:
    return [found.difference for found in facts.program.analysis(Cancellations).found]


def products_in_them(facts: Facts) -> list[Node]:
    return [n for found in facts.program.analysis(Cancellations).found for n in found.contractions]


def residuals(facts: Facts) -> Iterator[Node]:
    """A prediction minus its target. Two products have rounding errors already, and a bias or a
    mean that is broadcast cannot cancel every element."""
    program, arithmetic = facts.program, facts.arithmetic
    products = [
        n for n in program.with_role(Role.CONTRACTION) if not contraction.asks_for_precision(n)
    ]
    computed, uniform = downstream(results_of(products), carries_errors), program.scalars.uniform
    sums: dict[Value, set[_Kind]] = {}

    def kinds(value: Value, term: Term) -> set[_Kind]:
        if term.is_repeated or value in uniform:
            return set()
        if term.core not in sums:
            return {(term.sign, value in computed)}
        return {(term.sign * sign, is_computed) for sign, is_computed in sums[term.core]}

    for node in program.with_role(Role.ARITHMETIC):
        if node.name in SUMS_OF_TWO and node.output.is_float:
            left, right = map(kinds, node.inputs, arithmetic.terms(node))
            sums[node.output] = left | right
            meet = any((-sign, not is_computed) in right for sign, is_computed in left)
            if meet and not facts.is_state(node.output):
                yield node


def subtracted_means(facts: Facts) -> Iterator[Node]:
    """Sums that are subtracted from their own data, or from another sum."""
    program, scales = facts.program, facts.arithmetic.only_scales

    def through_sums(node: Node, value: Value) -> bool:
        return node.role is Role.SUM or scales(node, value)

    for node in filter(facts.arithmetic.is_difference, program.with_role(Role.ARITHMETIC)):
        if facts.is_state(node.output):
            continue
        sides = [upstream([value], scales) for value in node.inputs]
        for side, other in (sides, sides[::-1]):
            other = other - program.scalars.uniform
            is_mean = any(value.producer.role in _MEANS for value in other)
            for total in (value.producer for value in side if value.producer.role in _TOTALS):
                if is_mean or (other and other & upstream(total.data, through_sums)):
                    yield total


_CANCELS = "is one side of a difference that cancels"
_PRODUCTS = "is in a difference of products that cancels"
RULES = [
    Rule("cancellation", _CANCELS, Need.WIDE_INPUTS, differences_of_squares),
    Rule("cancellation", _CANCELS, Need.EXACT_OPERANDS, products_in_them),
    Rule(
        "products", _PRODUCTS, Need.EXACT_INPUTS, lambda f: determinants(f.program), makes_entries
    ),
    Rule("products", _PRODUCTS, Need.EXACT_OPERANDS, lambda f: explained_squares(f.program)),
    Rule(
        "residual",
        "is a prediction that is subtracted from its target",
        Need.WIDE_INPUTS,
        residuals,
    ),
    Rule(
        "subtracted-mean",
        "is a mean that is subtracted from its own data or from another",
        Need.EXACT_TERMS,
        subtracted_means,
    ),
]
