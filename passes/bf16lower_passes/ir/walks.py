"""Walks over the graph. They cross loops, branches and calls, and none of them recurses."""

from collections.abc import Callable, Iterable

from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import BROADCASTS, Role

# Whether a walk may go between a node's given input and its outputs.
Passable = Callable[[Node, Value], bool]


def with_roles(roles: Iterable[Role]) -> Passable:
    allowed = frozenset(roles)
    return lambda node, _: node.role in allowed


def downstream(seeds: Iterable[Value], passable: Passable) -> set[Value]:
    """`seeds`, and the float values that are computed from them."""
    reached = set(seeds)
    pending = list(reached)
    while pending:
        value = pending.pop()
        for user in value.users:
            if passable(user, value):
                for output in user.outputs:
                    if output not in reached and output.is_float:
                        reached.add(output)
                        pending.append(output)
    return reached


def upstream(seeds: Iterable[Value], passable: Passable) -> set[Value]:
    """`seeds`, and the float values that they are computed from."""
    reached = set(seeds)
    pending = list(reached)
    while pending:
        node = pending.pop().producer
        for value in node.inputs:
            if value not in reached and value.is_float and passable(node, value):
                reached.add(value)
                pending.append(value)
    return reached


def origin(value: Value, roles: Iterable[Role] = (Role.LAYOUT,)) -> Value:
    """The value that `value` is, up to ops of `roles` and links that change nothing."""
    while value.producer.role in roles or value.producer.is_invariant:
        value = value.producer.inputs[0]
    return value


def repeats(node: Node) -> bool:
    """Whether `node` is a broadcast that makes its input larger."""
    return node.name in BROADCASTS and node.output.size > node.inputs[0].size


def readers(node: Node) -> list[Node]:
    """The users of `node`'s outputs, other than a loop's link that hands itself on."""
    return [user for value in node.outputs for user in value.users if user is not node]


def other_input(node: Node, value: Value) -> Value:
    left, right = node.inputs
    return right if left is value else left
