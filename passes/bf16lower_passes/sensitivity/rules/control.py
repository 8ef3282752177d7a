"""A loop that runs until an error is small takes rounding noise for that error.

An adaptive solver then takes many times the steps, and a sampler's chains stop mixing, while each
result still looks plausible.
"""

from bf16lower_passes.analysis.exponentials import softmax_inputs
from bf16lower_passes.analysis.gradients import saved_array
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import (
    is_order_test,
    is_ranking,
    loops_around,
    operands_of,
    upstream,
    walk,
)
from bf16lower_passes.sensitivity.rule import Facts, Need, Rule


def products(facts: Facts) -> list[Node]:
    return [n for n in facts.program.analysis(_steering_ops) if n.role is Role.CONTRACTION]


def other_ops(facts: Facts) -> list[Node]:
    return [n for n in facts.program.analysis(_steering_ops) if n.role is not Role.CONTRACTION]


def _steering_ops(program: Program) -> list[Node]:
    """The ops whose floats reach the predicate of a loop."""
    loops = (node for node in program.with_role(Role.OTHER) if node.name == "while")
    tests = {loop: found for loop in loops if (found := _float_tests(loop))}
    if not tests:
        return []
    logits = softmax_inputs(program)

    def is_inside(node: Node) -> bool:
        return not tests.keys().isdisjoint(loops_around(node))

    def passes(node: Node, value: Value) -> bool:
        return value not in logits and not is_ranking(node)

    tested = operands_of(test for found in tests.values() for test in found)
    reaching = {value.producer for value in upstream(tested, passes)}
    inner = (node for node in reaching if node.role is Role.CONTRACTION and is_inside(node))
    arrays = set(map(saved_array, operands_of(inner)))

    # Before the loop, an error is made once, and is no noise. But a first evaluation of the loop's
    # own function, which reads the same arrays, must agree with the later ones.
    def goes_on(node: Node, value: Value) -> bool:
        is_own = node.role is not Role.CONTRACTION or is_inside(node)
        return passes(node, value) and (
            is_own or not arrays.isdisjoint(map(saved_array, node.data))
        )

    return sorted({value.producer for value in upstream(tested, goes_on)}, key=lambda n: n.order)


def _float_tests(loop: Node) -> list[Node]:
    """The comparisons of floats from which a loop's predicate is computed."""

    def discrete_inputs(value: Value) -> list[Value]:
        node = value.producer
        return [] if node.data else node.inputs

    deciding = walk(loop.regions[0].terminator.inputs, discrete_inputs)
    return [value.producer for value in deciding if is_order_test(value.producer)]


_STEERS = "decides when a loop ends, and rounding noise would steer that loop"
RULES = [
    Rule("control", _STEERS, Need.EXACT_OPERANDS, products),
    Rule("control", _STEERS, Need.WIDE_RESULTS, other_ops, through=lambda *_: False),
]
