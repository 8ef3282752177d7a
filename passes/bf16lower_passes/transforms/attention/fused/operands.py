"""Tell which operands of a region's products are the queries, keys, values and cotangent."""

from collections.abc import Sequence
from dataclasses import dataclass

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.rewrites.tiling.loop import Grid
from bf16lower_passes.rewrites.tiling.recipe import Part, Recipe, source_instruction
from bf16lower_passes.rewrites.tiling.steps import is_copyable

_VIEWS = (Role.LAYOUT, Role.LINK)
_DEEPEST_COMPARISON = 24  # Ops. A backward pass rebuilds an operand in far fewer.


@dataclass(frozen=True)
class Operands:
    """Each array, as every part that is a view or a copy of it."""

    queries: list[Part]
    keys: list[Part]
    values: list[Part]  # The very list of the keys, if they are one array.
    cotangent: list[Part]  # Empty in a forward pass.


def sort_operands(
    program: Program, parts: Sequence[Part], of_scores: Sequence[Part], grid: Grid
) -> Operands | None:
    """`of_scores` are the two that make the scores. None if they are not one attention's."""
    if any(feature_axis(part) is None for part in parts):
        return None
    groups: list[tuple[Part, list[Part]]] = []
    for part in dict.fromkeys((*of_scores, *parts)):
        source = _source(program, part)
        group = next((g for known, g in groups if _is_same_part(known, source)), None)
        if group is None:
            groups.append((source, [part]))
        else:
            group.append(part)
    by_query, by_key = (
        [group for _, group in groups if axis in group[0].axes]
        for axis in (grid.queries, grid.keys)
    )
    if len(by_query) + len(by_key) != len(groups) or {len(by_query), len(by_key)} - {1, 2}:
        return None
    operands = Operands(by_query[0], by_key[0], by_key[-1], by_query[1] if by_query[1:] else [])
    q, k, v = (labels(group[0]) for group in (operands.queries, operands.keys, operands.values))
    is_regular = k == v and k - q == {grid.keys} and all(labels(g[0]) == q for g in by_query)
    return operands if is_regular else None


def group_sides(recipe: Recipe, parts: Sequence[Part]) -> list[list[Part]]:
    """For each mask or bias, the parts that `parts` repeat, turn or round it from."""
    groups: list[list[Part]] = []
    for part in parts:
        while (how := recipe[part]) and (how.node.role in _VIEWS or _is_copy(part.value)):
            part = how.inputs[0]
        group = next((group for group in groups if _is_same_part(group[0], part)), None)
        if group is None:
            groups.append([part])
        elif part not in group:
            group.append(part)
    return groups


def is_product(node: Node) -> bool:
    """An `einsum` that sums over nothing, such as a factor for each head, is only a `multiply`."""
    return node.role is Role.CONTRACTION and contraction.extent(node).k > 1


def labels(part: Part) -> set[int]:
    return {axis for axis in part.axes if axis is not None}


def feature_axis(part: Part) -> int | None:
    """The one axis of `part` that is not an axis of the scores."""
    sizes = enumerate(part.value.shape)
    found = [at for at, size in sizes if size > 1 and part.axes[at] is None]
    return found[0] if len(found) == 1 else None


def _source(program: Program, part: Part) -> Part:
    """What `part` is a transposed, reshaped or rounded form of."""
    while part.value.producer.name in ("transpose", "reshape") or _is_copy(part.value):
        instruction = source_instruction(program, part, is_derived=False)
        if instruction is None or feature_axis(instruction.inputs[0]) is None:
            break
        part = instruction.inputs[0]
    return part


def _is_copy(value: Value) -> bool:
    """Whether `value` is its producer's first input, perhaps rounded."""
    node = value.producer
    if node.role is Role.CAST:
        return value.is_float and node.inputs[0].is_float
    is_passed = node.is_invariant and node.name in ("while", "optimization_barrier")
    return is_passed or node.name == "sdy.sharding_constraint"


def _is_same_part(one: Part, other: Part) -> bool:
    return one.axes == other.axes and _is_same(one.value, other.value, _DEEPEST_COMPARISON)


def _is_same(one: Value, other: Value, depth: int) -> bool:
    """Whether the same ops compute both, from the same values."""
    while _is_copy(one):
        one = one.producer.inputs[0]
    while _is_copy(other):
        other = other.producer.inputs[0]
    if one is other:
        return True
    left, right = one.producer, other.producer
    is_pure = left.role in (Role.CONSTANT, Role.EXTRACT) or is_copyable(left)
    if not depth or not is_pure or left.regions or len(left.inputs) != len(right.inputs):
        return False
    if (left.name, one.shape, one.is_float) != (right.name, other.shape, other.is_float):
        return False
    names = {*left.op.attributes, *right.op.attributes}
    return all(left.attribute(name) == right.attribute(name) for name in names) and all(
        _is_same(a, b, depth - 1) for a, b in zip(left.inputs, right.inputs, strict=True)
    )
