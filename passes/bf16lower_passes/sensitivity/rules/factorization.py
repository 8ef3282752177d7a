"""A factorization or a solve multiplies errors by the matrix's condition number."""

from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import downstream, results_of
from bf16lower_passes.sensitivity.rule import Facts, Need, Rule


def factorizations(facts: Facts) -> list[Node]:
    return facts.program.with_role(Role.FACTORIZATION)


def products_with_their_results(facts: Facts) -> list[Node]:
    results = set(results_of(factorizations(facts))) - facts.program.scalars.uniform
    solved = downstream(results, facts.arithmetic.only_scales)
    return [n for n in facts.program.with_role(Role.CONTRACTION) if not solved.isdisjoint(n.inputs)]


RULES = [
    Rule("solved", "comes from a factorization or solve", Need.EXACT_RESULTS, factorizations),
    Rule("factorized", "is factorized or solved", Need.EXACT_INPUTS, factorizations),
    Rule(
        "times-inverse",
        "is multiplied by an inverse or a factor",
        Need.EXACT_INPUTS,
        products_with_their_results,
        in_16_bits="leave",
    ),
]
