"""Find what a region's softmax is given: its scores, scaled, with what is added or put in place."""

import math
from dataclasses import dataclass

from bf16lower_passes.ir.constants import splat_value
from bf16lower_passes.ir.nodes import Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.rewrites.tiling.recipe import Part, Recipe
from bf16lower_passes.transforms.attention.fused.evaluation import NotComputable, needed_for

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
    def find(cls, recipe: Recipe, scores: Value) -> "Logits":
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
