"""Take into a region a softmax's division that comes after the product with the values."""

import dataclasses

from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import other_input, results_of, walk
from bf16lower_passes.rewrites.tiling.region import Region
from bf16lower_passes.rewrites.tiling.steps import is_copyable

_MOST_OPS = 64  # With its gradient, it takes about twenty.
_VIEWS = (Role.LAYOUT, Role.CAST)


def with_late_division(region: Region) -> tuple[Region, list[Value]]:
    """The region, and the quotients that are now its results. Evaluation will confirm them."""
    products = (n.output for n in region.members - region.roots if n.role is Role.CONTRACTION)

    def small_users(value: Value) -> list[Node]:
        users = (u for u in value.users if u.block is value.block and is_copyable(u))
        return [
            u for u in users if u.role is not Role.CONTRACTION and not region.is_large(u.output)
        ]

    def views(value: Value) -> list[Value]:
        return results_of(user for user in small_users(value) if user.role in _VIEWS)

    found = [
        (product, total, user.output)
        for product in products
        for view in walk([product], views)
        for user in small_users(view)
        if user.name in ("divide", "multiply")
        and (total := _sum_behind(region, other_input(user, view)))
    ]
    if len(found) != 1:
        return region, []
    *ends, quotient = found[0]
    added: set[Node] = set()

    def following(value: Value) -> list[Value]:
        users = [] if value is quotient or len(added) > _MOST_OPS else small_users(value)
        added.update(users)
        return results_of(users)

    derived = region.derived.union(walk(ends, following))
    members = region.members | added
    inner = derived.intersection(value for node in members for value in node.inputs)
    return dataclasses.replace(region, derived=derived, members=members, inner=inner), [quotient]


def _sum_behind(region: Region, value: Value) -> Value | None:
    """The sum over each row of which `value` is a function, if it is one of nothing else."""
    while not (value.producer.role is Role.SUM and value.producer in region.members):
        varying = {each for each in value.producer.inputs if not _is_even(each)}
        if len(varying) != 1 or not is_copyable(value.producer):
            return None
        (value,) = varying
    return value


def _is_even(value: Value) -> bool:
    node = value.producer
    return node.role is Role.CONSTANT or (node.role in _VIEWS and _is_even(node.inputs[0]))
