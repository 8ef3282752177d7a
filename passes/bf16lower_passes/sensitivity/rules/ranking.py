"""Scores that round to the same value tie, and the first of them wins."""

from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.sensitivity.rule import Facts, Need, Rule


def rankings(facts: Facts) -> list[Node]:
    return [
        node
        for node in facts.program.with_role(Role.OTHER)
        if node.name in ("sort", "chlo.top_k") or (node.name == "reduce" and len(node.outputs) > 1)
    ]


RULES = [
    Rule("ranking", "goes on to a ranking, where rounding makes ties", Need.WIDE_INPUTS, rankings)
]
