"""Tell whether a region computes what a fused kernel does, and with which arrays."""

from dataclasses import dataclass

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.semantics import comparison_direction
from bf16lower_passes.rewrites.tiling.loop import Grid
from bf16lower_passes.rewrites.tiling.recipe import Part, Recipe
from bf16lower_passes.rewrites.tiling.region import Region
from bf16lower_passes.transforms.attention.fused.evaluation import (
    MaskPattern,
    MaskPatterns,
    NotComputable,
)
from bf16lower_passes.transforms.attention.fused.experiment import OFFSETS, Experiment, KernelResult
from bf16lower_passes.transforms.attention.fused.logits import (
    Logits,
    Mismatch,
    Operands,
    feature_axis,
    group_sides,
    has_only_score_axes,
    is_product,
    known_early,
    labels,
    sort_operands,
)
from bf16lower_passes.transforms.attention.fused.masks import Masking, masking_of

_BRANCHING = frozenset({"maximum", "minimum", "abs", "compare", "is_finite"})


@dataclass(frozen=True)
class Match:
    """A region, as a call of a fused kernel."""

    operands: Operands
    scale: float
    logits: Logits
    masking: Masking
    results: dict[Part, KernelResult]

    @property
    def has_gradients(self) -> bool:
        return any(result.kind for result in self.results.values())

    @property
    def bias_gradients(self) -> list[Part]:
        return [part for part, result in self.results.items() if result.kind >= OFFSETS]


def match(
    program: Program,
    region: Region,
    recipe: Recipe,
    results: list[Part],
    grid: Grid,
    patterns: MaskPatterns,
) -> Match:
    """`recipe` cuts every axis of the scores. Raises `Mismatch`."""
    members = {p: how for p, how in recipe.items() if how and how.node in region.members}
    read = [(how.node, part) for how in members.values() for part in how.inputs]
    read = [(node, part) for node, part in read if part not in members]
    of_scores = next(how.inputs for p, how in members.items() if p.value is region.scores)
    # The first part of each array is then the one that is ready in time for the kernel.
    positions = {node: position for position, node in enumerate(region.in_order(program))}
    read.sort(key=lambda pair: positions[pair[0]])
    early = known_early(recipe)
    arrays = [
        part
        for node, part in read
        if is_product(node) or not (part in early or has_only_score_axes(part))
    ]
    operands = sort_operands(program, arrays, of_scores, grid)
    if operands is None or not all(map(_is_like_a_kernels, results)):
        raise Mismatch("it gives or reads more than a kernel does")
    if any(_branches(region, how.node) for how in members.values()):
        raise Mismatch("it clips or ranks its scores")
    others = list(dict.fromkeys(part for _, part in read if part not in arrays))
    try:
        logits = Logits.find(recipe, region.scores)
        sides = _sides(recipe, others, logits, patterns)
        experiment = Experiment(recipe, logits, operands, sides, grid)
        kinds = experiment.conclude(results)
    except NotComputable:
        raise Mismatch("it does more to its scores than scale, bias and mask them") from None
    needs_bias = any(result.kind >= OFFSETS for result in kinds.values())
    grouped = labels(operands.queries[0]) - labels(operands.keys[0]) - {grid.queries}
    masking = masking_of(logits, grid, patterns, experiment.highest_fill, needs_bias, grouped)
    return Match(operands, experiment.scale, logits, masking, kinds)


def _sides(
    recipe: Recipe, parts: list[Part], logits: Logits, patterns: MaskPatterns
) -> list[tuple[list[Part], MaskPattern | None]]:
    early = known_early(recipe)
    known = {part: patterns.of(recipe, part) for part in parts if part in early}
    fixed = [([part], pattern) for part, pattern in known.items() if pattern]
    free = [part for part in parts if not known.get(part)]
    # Each pattern with a window gets the same random mask.
    if len({pattern.window for _, pattern in fixed} - {None}) > 1:
        free += [group[0] for group, pattern in fixed if pattern.window]
        fixed = [(group, pattern) for group, pattern in fixed if not pattern.window]
    groups = group_sides(recipe, free)
    if not all(has_only_score_axes(group[0]) for group in groups):
        raise NotComputable
    if any(logits.recipe.keys().isdisjoint(group) for group in groups):
        raise Mismatch("it changes its weights after the softmax, as dropout does")
    return [*fixed, *((group, None) for group in groups)]


def _is_like_a_kernels(result: Part) -> bool:
    return feature_axis(result) is not None or has_only_score_axes(result)


def _branches(region: Region, node: Node) -> bool:
    """Whether `node` may act only on scores that no trial has. A maximum's gradient tests ==."""
    if node.role is Role.CAST:
        return node.inputs[0].is_float and not node.output.is_float
    if node.name == "compare" and comparison_direction(node) == "EQ":
        return False
    return node.name in _BRANCHING and region.is_large(node.output)
