"""Scores that round to the same value tie, and those near a threshold cross it."""

import math
from collections.abc import Iterator

from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import is_order_test, is_ranking, upstream
from bf16lower_passes.sensitivity.rule import Facts, Need, Rule


def rankings(facts: Facts) -> list[Node]:
    return list(filter(is_ranking, facts.program.with_role(Role.OTHER)))


def thresholds(facts: Facts) -> Iterator[Node]:
    known = facts.program.scalars.known
    for node in filter(is_order_test, facts.program.with_role(Role.COMPARE)):
        if node.block.owner is not None and is_ranking(node.block.owner):
            continue
        bounds = [abs(known[value]) for value in node.inputs if value in known]
        scores = [value for value in node.inputs if value not in known]
        # Rounding keeps a sign, and a clipped activation hardly moves when its test flips.
        is_harmless = bounds and (bounds[0] in (0, math.inf) or any(map(_is_clipped, scores)))
        if not is_harmless or any(_is_random_draw(score, facts) for score in scores):
            yield node


def _is_clipped(value: Value) -> bool:
    return any(user.name in ("maximum", "minimum", "clamp") for user in value.users)


def _is_random_draw(value: Value, facts: Facts) -> bool:
    sources = upstream([value], facts.arithmetic.only_scales)
    return any(source.producer.name == "bitcast_convert" for source in sources)


RULES = [
    Rule("ranking", "goes on to a ranking, where rounding makes ties", Need.WIDE_INPUTS, rankings),
    Rule("threshold", "is compared with a threshold", Need.WIDE_INPUTS, thresholds),
]
