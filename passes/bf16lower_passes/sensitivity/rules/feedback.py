"""A product that is fed back into itself compounds its errors, with nothing to squash them."""

from bf16lower_passes.analysis.feedback import Feedback
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.sensitivity.rule import Facts, Need, Rule


def products(facts: Facts) -> list[Node]:
    return facts.program.analysis(Feedback).products


def ops_between_them(facts: Facts) -> list[Node]:
    return facts.program.analysis(Feedback).between


_FED_BACK = "is fed back into a product with no nonlinearity between, so its errors compound"
RULES = [
    Rule("feedback", _FED_BACK, Need.EXACT_OPERANDS, products),
    Rule("feedback", _FED_BACK, Need.WIDE_RESULTS, ops_between_them, through=lambda *_: False),
]
