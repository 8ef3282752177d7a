"""The one graph walk, the one fixed-point solver, and the slices that are built on them.

They cross loops, branches and calls, and none of them recurses.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from bf16lower_passes.ir.nodes import Mark, Node, Value
from bf16lower_passes.ir.op_table import (
    BROADCASTS,
    COLLECTIVES,
    ELEMENTWISE,
    MOVEMENT,
    POOLING,
    Role,
)
from bf16lower_passes.ir.semantics import comparison_direction

# Whether a walk may go between a node's given input and its outputs.
Passable = Callable[[Node, Value], bool]


Item = TypeVar("Item", bound=Hashable)


def walk(seeds: Iterable[Item], neighbours: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """`seeds` and all that they lead to, breadth first. Each is given to `neighbours` once."""
    reached = list(dict.fromkeys(seeds))
    seen = set(reached)
    for item in reached:
        for neighbour in neighbours(item):
            if neighbour not in seen:
                seen.add(neighbour)
                reached.append(neighbour)
    return reached


def solve(
    nodes: Sequence[Node], start: Iterable[Node], update: Callable[[Node], Iterable[Value]]
) -> None:
    """Run a forward analysis to its fixed point, over `nodes` as `Graph.in_order` gives them.

    `update` recomputes the facts about a node's outputs, and returns the outputs that changed.
    """
    is_due = bytearray(len(nodes))
    for node in start:
        is_due[node.order] = True
    at = 0
    while (at := is_due.find(True, at)) >= 0 or (at := is_due.find(True)) >= 0:
        is_due[at] = False
        for value in update(nodes[at]):
            for user in value.users:
                is_due[user.order] = True


def spread_bits(
    nodes: Sequence[Node], seeds: Mapping[Value, int], passable: Passable | None = None
) -> dict[Value, int]:
    """For each value, the union of the `seeds` that it is computed from. Sets are the bits of an
    integer, so that one walk serves every seed."""
    reached = dict(seeds)

    def update(node: Node) -> list[Value]:
        joined = 0
        for value in node.inputs:
            if (more := reached.get(value)) and (passable is None or passable(node, value)):
                joined = joined | more if joined else more
        changed = [v for v in node.outputs if joined & ~reached.get(v, 0)]
        for value in changed:
            reached[value] = reached[value] | joined if value in reached else joined
        return changed

    solve(nodes, (user for value in seeds for user in value.users), update)
    return reached


def with_roles(roles: Iterable[Role]) -> Passable:
    allowed = frozenset(roles)
    return lambda node, _: node.role in allowed


# These three are `walk`, written out: they take a good part of the passes' time.
def downstream(seeds: Iterable[Value], passable: Passable) -> set[Value]:
    """`seeds`, and the float values that are computed from them."""
    seen = set(reached := list(seeds))
    for value in reached:
        for user in value.users:
            for output in user.outputs:
                if output not in seen and output.is_float and passable(user, value):
                    seen.add(output)
                    reached.append(output)
    return seen


def upstream(seeds: Iterable[Value], passable: Passable) -> set[Value]:
    """`seeds`, and the float values that they are computed from."""
    seen = set(reached := list(seeds))
    for value in reached:
        node = value.producer
        for source in node.inputs:
            if source not in seen and source.is_float and passable(node, source):
                seen.add(source)
                reached.append(source)
    return seen


def all_after(seeds: Iterable[Value]) -> set[Value]:
    """`seeds` and all that is computed from them, of any type."""
    seen = set(reached := list(seeds))
    for value in reached:
        for user in value.users:
            for output in user.outputs:
                if output not in seen:
                    seen.add(output)
                    reached.append(output)
    return seen


def all_before(seeds: Iterable[Value]) -> set[Value]:
    """`seeds` and all that they are computed from, of any type."""
    return set(walk(seeds, lambda value: value.producer.inputs))


def origin(value: Value, roles: Iterable[Role] = (Role.LAYOUT,)) -> Value:
    """The value that `value` is, up to ops of `roles` and links that change nothing."""
    while (node := value.producer).role in roles or (node.role is Role.LINK and node.is_invariant):
        value = node.inputs[0]
    return value


def repeats(node: Node) -> bool:
    """Whether `node` is a broadcast that makes its input larger."""
    return node.name in BROADCASTS and node.output.size > node.inputs[0].size


_LIGHT = ELEMENTWISE | MOVEMENT | COLLECTIVES


def is_light(node: Node, _: Value | None = None) -> bool:
    """Whether `node` only maps, moves or pools elements, so that their errors pass through it."""
    return node.role in _LIGHT or node.name in POOLING


def carries_errors(node: Node, _: Value | None = None) -> bool:
    """Whether each element's error passes through `node` on its own, and is not repeated."""
    return is_light(node) and not repeats(node)


def is_ranking(node: Node) -> bool:
    """Whether `node` is a `sort`, a `top_k`, or an `argmax` or `argmin`."""
    return node.name in ("sort", "chlo.top_k") or (node.name == "reduce" and len(node.outputs) > 1)


def is_order_test(node: Node) -> bool:
    """Whether the program asks at `node` which of two floats is larger."""
    if node.name != "compare" or not node.data or node.has(Mark.SHORTCUT):
        return False
    return comparison_direction(node) not in ("EQ", "NE")


def loops_around(node: Node) -> list[Node]:
    owners = (block.owner for block in node.block.enclosing())
    return [owner for owner in owners if owner is not None and owner.name == "while"]


def operands_of(nodes: Iterable[Node]) -> list[Value]:
    """The float inputs of `nodes`."""
    return [value for node in nodes for value in node.data]


def results_of(nodes: Iterable[Node]) -> list[Value]:
    return [value for node in nodes for value in node.outputs]


def readers(node: Node) -> list[Node]:
    """The users of `node`'s outputs, other than a loop's link that hands itself on."""
    return [user for value in node.outputs for user in value.users if user is not node]


def other_input(node: Node, value: Value) -> Value:
    left, right = node.inputs
    return right if left is value else left
