"""A running total in 16 bits stops growing once its terms are 256 times smaller than it."""

from collections.abc import Iterator

from bf16lower_passes.ir.nodes import Node, Value, is_edge
from bf16lower_passes.ir.op_table import (
    ELEMENTWISE,
    MOVEMENT,
    SUMS_OF_TWO,
    Role,
)
from bf16lower_passes.ir.walks import (
    downstream,
    origin,
    repeats,
)
from bf16lower_passes.sensitivity.rule import Facts, Need, Rule

_SHORTEST_CHAIN = 16


def long_sums(facts: Facts) -> list[Node]:
    return unrolled_sums(facts) + [
        node
        for node in facts.program.with_role(Role.SUM, Role.SCATTER_ADD)
        if node.name != "reduce" or node.inputs[0].size > node.output.size
    ]


def unrolled_sums(facts: Facts) -> list[Node]:
    """Long chains of additions whose partial totals nothing else reads, as `sum(terms)` makes."""
    chains: dict[Value, list[Node]] = {}
    for node in facts.program.with_role(Role.ARITHMETIC):
        if node.name in SUMS_OF_TWO and node.output.dtype == facts.format.dtype:
            totals = [chains.pop(v) for v in node.inputs if v in chains and len(v.users) == 1]
            chains[node.output] = max(totals, key=len, default=[])
            chains[node.output].append(node)
    return [node for chain in chains.values() if len(chain) >= _SHORTEST_CHAIN for node in chain]


def loop_accumulators(facts: Facts) -> Iterator[Node]:
    for link in facts.program.with_role(Role.LINK):
        if link.is_carry and (adds := _only_added_to(link)):
            yield from (link, *adds)


def _only_added_to(carry: Node) -> list[Node]:
    """The additions that take a carry through its loop, if nothing else in the body reads it."""
    value = carry.outputs[1]
    adds: list[Node] = []
    while value is not carry.inputs[1]:
        if len(value.users) != 1:
            return []
        (user,) = value.users
        if user.name != "add" and not (user.name == "subtract" and user.inputs[0] is value):
            return _through_inner_loop(user, carry, adds)
        adds.append(user)
        value = user.output
    # The new total may be stacked, as a running sum is, but feeds nothing else.
    is_private = all(user is carry or user.role in MOVEMENT for user in value.users)
    return adds if is_private else []


def _through_inner_loop(user: Node, carry: Node, adds: list[Node]) -> list[Node]:
    hands_on = user.is_carry and user is not carry and user.outputs[2] is carry.inputs[1]
    return [*adds, user] if hands_on and _only_added_to(user) else []


def casts_around_statistics(facts: Facts) -> set[Node]:
    """JAX computes a 16-bit sum, mean or variance in f32 by itself, between two casts. What is
    done with it next is fragile, and so is what it was summed from."""
    program, dtype = facts.program, facts.format.dtype

    def is_f32_map(node: Node, _: Value) -> bool:
        is_f32 = bool(node.outputs) and node.output.dtype == "f32"
        return is_f32 and (node.role in ELEMENTWISE or node.role in MOVEMENT) and not repeats(node)

    def is_statistic(node: Node) -> bool:
        return node.role is Role.SUM or node.role is Role.FACTORIZATION

    widening = [
        node
        for node in program.with_role(Role.CAST)
        if (node.inputs[0].dtype, node.output.dtype) == (dtype, "f32") and not is_edge(node)
    ]
    fed = downstream([node.output for node in widening], is_f32_map)
    statistics = {user for value in fed for user in value.users if is_statistic(user)}
    results = [value for node in statistics for value in node.outputs if value.is_float]
    derived = downstream(results, lambda node, value: is_f32_map(node, value) or is_statistic(node))
    sources = {origin(value, MOVEMENT).producer for node in statistics for value in node.data}
    narrowing = {
        user
        for value in derived
        for user in value.users
        if user.role is Role.CAST and user.output.dtype == dtype and not is_edge(user)
    }
    return narrowing | sources.intersection(widening)


RULES = [
    Rule(
        "statistic",
        "is a sum or a statistic, which would be rounded before it is used",
        Need.WIDE_ACCUMULATOR,
        casts_around_statistics,
    ),
    Rule(
        "long-sum", "is a long sum, which loses its small terms", Need.WIDE_ACCUMULATOR, long_sums
    ),
    Rule(
        "accumulator",
        "is a loop's accumulator, which loses small terms",
        Need.WIDE_ACCUMULATOR,
        loop_accumulators,
    ),
]
