"""An angle of 100 is off by a quarter of a radian in bf16."""

from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.sensitivity.rule import Facts, Need, Rule


def periodic_ops(facts: Facts) -> list[Node]:
    return facts.program.with_role(Role.PERIODIC)


RULES = [Rule("angle", "is an angle for sin or cos", Need.EXACT_INPUTS, periodic_ops)]
