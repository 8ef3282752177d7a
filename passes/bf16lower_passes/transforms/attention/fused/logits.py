"""Find what a region's softmax is given, and which arrays are its queries, keys and values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.semantics import splat_value
from bf16lower_passes.rewrites.tiling.loop import Grid
from bf16lower_passes.rewrites.tiling.recipe import Part, Recipe, source_instruction
from bf16lower_passes.rewrites.tiling.splitting import is_copyable
from bf16lower_passes.transforms.attention.fused.evaluation import NotComputable, needed_for

# Find what a region's softmax is given: its scores, scaled, with what is added or put in place.

HIDDEN_BY = -8000.0  # The least that a mask must take from a score. It admits -1e4.


class Mismatch(Exception):
    """The region differs from what a fused kernel computes. The message says how."""


@dataclass(frozen=True)
class Logits:
    """The ops from the scores to the softmax.

    Attributes:
        recipe: computes `part`, and reads `scores`.
        scored: the parts of it that depend on the scores.
        gates: the predicate of each `select` on the way, and its value that lets the scores by.
    """

    part: Part
    scores: Part
    recipe: Recipe
    scored: frozenset[Part]
    gates: tuple[tuple[Part, bool], ...]

    @classmethod
    def find(cls, recipe: Recipe, scores: Value) -> Logits:
        start = next(part for part in recipe if part.value is scores)
        scored, pooled, power = {start}, set[Part](), None
        for part, how in recipe.items():
            if how is None or scored.isdisjoint(how.inputs):
                continue
            if how.node.name == "exponential":
                power = how.inputs[0]
                break
            scored.add(part)
            if how.combined or not pooled.isdisjoint(how.inputs):
                pooled.add(part)
        while power in pooled:  # Back past the maximum that is taken off.
            how = recipe[power]
            inputs = [each for each in how.inputs if each in scored] if how else []
            power = next((each for each in inputs if each not in pooled), inputs[0])
        if power is None:
            raise NotComputable
        steps = needed_for(recipe, [power], {start: None}) | {start: None}
        gates = tuple(
            (how.inputs[0], how.inputs[1] in scored)
            for part, how in steps.items()
            if how and part in scored and how.node.name == "select"
        )
        return cls(power, start, steps, frozenset(scored.intersection(steps)), gates)


def varying_axes(recipe: Recipe, fixed: Part | None = None) -> dict[Part, frozenset[int]]:
    """The axes of the scores along which each part may change, if `fixed` does not."""
    found: dict[Part, frozenset[int]] = {}
    for part, how in recipe.items():
        axes: set[int | None] = set()
        if how is None:
            node = part.value.producer
            is_even = part == fixed or (
                node.role is Role.CONSTANT and splat_value(node) is not None
            )
            axes = set() if is_even else set(part.axes)
        elif how.node.role is Role.IOTA:
            axes = {part.axes[how.node.attribute("iota_dimension").value]}
        else:
            axes = axes.union(*(found[each] for each in how.inputs))
        found[part] = frozenset(axis for axis in axes if axis is not None)
    return found


def known_early(recipe: Recipe) -> set[Part]:
    """The parts that depend on no array of the running program."""
    found: set[Part] = set()
    for part, how in recipe.items():
        if found.issuperset(how.inputs) if how else part.value.producer.role is Role.CONSTANT:
            found.add(part)
    return found


def has_only_score_axes(part: Part) -> bool:
    sizes = zip(part.axes, part.value.shape, strict=True)
    return math.prod(size for axis, size in sizes if axis is None) == 1


# Tell which operands of a region's products are the queries, keys, values and cotangent.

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
