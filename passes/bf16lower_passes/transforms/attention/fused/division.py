"""Take into a region a softmax's division that comes after the product with the values."""

import dataclasses

from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import origin, other_input, results_of, walk
from bf16lower_passes.rewrites.tiling.region import Region
from bf16lower_passes.rewrites.tiling.steps import is_copyable

_FARTHEST = 16  # In ops, from the product or the sum to the end of the division's gradient.
_VIEWS = (Role.LAYOUT, Role.CAST)


def with_late_division(region: Region) -> tuple[Region, list[Value]]:
    """The region, and the quotients that are now its results. Evaluation will confirm them."""
    products = (n.output for n in region.members - region.roots if n.role is Role.CONTRACTION)

    def light_users(value: Value) -> list[Node]:
        return [
            user
            for user in value.users
            if user.block is value.block and is_copyable(user) and user.role is not Role.CONTRACTION
            if not (user in region.members and region.is_large(user.output))
        ]

    def views(value: Value) -> list[Value]:
        return results_of(user for user in light_users(value) if user.role in _VIEWS)

    found = [
        (product, total, user.output)
        for product in products
        for view in walk([product], views)
        for user in light_users(view)
        if user.name in ("divide", "multiply")
        and (total := _sum_behind(region, other_input(user, view)))
    ]
    if len(found) != 1:
        return region, []
    *ends, quotient = found[0]
    # The output's cotangent is divided alike on its way to a product, and stays outside.
    divided = (origin(value, _VIEWS).producer for root in region.roots for value in root.inputs)
    outside = {
        origin(other_input(node, value), _VIEWS)
        for node in divided
        for value in node.inputs
        if node.name in ("divide", "multiply") and _sum_behind(region, value)
    }
    after = set(ends)
    for _ in range(_FARTHEST):
        after.update(set(results_of(u for v in after for u in light_users(v))) - outside)
    read = after.intersection(value for node in region.members for value in node.inputs)
    between = walk([quotient, *read], lambda value: after.intersection(value.producer.inputs))
    added, derived = {value.producer for value in between}, region.derived.union(between)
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
