"""A factorization or a solve multiplies errors by the matrix's condition number."""

from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import PLAIN, Role
from bf16lower_passes.ir.walks import downstream, operands_of, results_of, upstream, with_roles
from bf16lower_passes.sensitivity.rule import Facts, Need, Rule


def factorizations(facts: Facts) -> list[Node]:
    return facts.program.with_role(Role.FACTORIZATION)


def products_with_their_results(facts: Facts) -> list[Node]:
    results = set(results_of(factorizations(facts))) - facts.program.scalars.uniform
    solved = downstream(results, facts.arithmetic.only_scales)
    return [n for n in facts.program.with_role(Role.CONTRACTION) if not solved.isdisjoint(n.inputs)]


def inner_products(facts: Facts) -> list[Node]:
    """`a @ b` in an `a @ b @ a.T` that is factorized. Rounding it leaves that matrix asymmetric."""
    term = facts.arithmetic.term
    factorized = upstream(operands_of(factorizations(facts)), with_roles(PLAIN))
    return [
        inner
        for outer in facts.program.with_role(Role.CONTRACTION)
        if outer.output in factorized
        for product, side in (outer.inputs[:2], outer.inputs[1::-1])
        if (inner := term(product).core.producer).role is Role.CONTRACTION
        and any(term(operand).core is term(side).core for operand in inner.inputs[:2])
    ]


RULES = [
    Rule("solved", "comes from a factorization or solve", Need.EXACT_RESULTS, factorizations),
    Rule("factorized", "is factorized or solved", Need.EXACT_INPUTS, factorizations),
    Rule("factorized", "is factorized or solved", Need.EXACT_OPERANDS, inner_products),
    Rule(
        "times-inverse",
        "is multiplied by an inverse or a factor",
        Need.EXACT_INPUTS,
        products_with_their_results,
        in_16_bits="leave",
    ),
]
