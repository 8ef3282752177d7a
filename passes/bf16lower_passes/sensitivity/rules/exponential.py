"""An exponential turns an absolute error into a relative one, and a log does the reverse."""

import math

from bf16lower_passes.analysis.exponentials import magnifies_errors
from bf16lower_passes.analysis.gradients import Gradients
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import carries_errors, downstream, is_light, results_of, upstream
from bf16lower_passes.sensitivity.rule import Facts, Need, Rule

_LARGEST_PLAIN_POWER = 4


def exponentials(facts: Facts) -> list[Node]:
    program = facts.program
    return [node for node in program.with_role(Role.EXPONENTIAL) if magnifies_errors(program, node)]


def powers(facts: Facts) -> list[Node]:
    """`decay ** distance` multiplies the error of its base by its exponent."""
    known = facts.program.scalars.known
    found = (node for node in facts.program.with_role(Role.FUNCTION) if node.name == "power")
    return [
        node for node in found if abs(known.get(node.inputs[1], math.inf)) > _LARGEST_PLAIN_POWER
    ]


def softmax_gradients(facts: Facts) -> list[Node]:
    """`p * (g - sum(p * g))` cancels. These ops combine a probability with a cotangent."""
    probabilities = downstream(results_of(exponentials(facts)), carries_errors)
    if not probabilities:
        return []
    backward = upstream(facts.program.analysis(Gradients).cotangents, is_light)
    return [
        node
        for node in facts.program.with_role(Role.ARITHMETIC)
        if node.output in backward and not probabilities.isdisjoint(node.inputs)
    ]


RULES = [
    Rule(
        "exponential",
        "goes on to an exponential or a log, as in a softmax or a loss, which magnifies its error",
        Need.WIDE_INPUTS,
        exponentials,
    ),
    Rule("power", "goes on to a power, which magnifies its error", Need.WIDE_INPUTS, powers),
    # In 16 bits, these already follow from the exponential's region.
    Rule(
        "softmax-gradient",
        "goes into the gradient of a softmax, which cancels",
        Need.WIDE_INPUTS,
        softmax_gradients,
        in_16_bits="leave",
    ),
]
