"""An angle of 100 is off by a quarter of a radian in bf16."""

from bf16lower_passes.analysis.arithmetic import periodic_ops
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.sensitivity.rule import Facts, Need, Rule


def readers_of_angles(facts: Facts) -> list[Node]:
    return periodic_ops(facts.program)


RULES = [Rule("angle", "is an angle for sin or cos", Need.EXACT_INPUTS, readers_of_angles)]
