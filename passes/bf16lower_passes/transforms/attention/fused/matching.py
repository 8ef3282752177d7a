"""Decide by experiment whether a region is what a fused kernel computes.

Everything that its ops read, beside the operands of its products, must be one number where the
kernel's mask sees a key, and one where it hides it. Its ops then treat all positions alike. They
are smooth, too, so it is enough to run them on a few small random inputs, beside the plain form.
"""

from dataclasses import dataclass

import numpy as np

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.rewrites.tiling.loop import Grid
from bf16lower_passes.rewrites.tiling.recipe import Part, Recipe
from bf16lower_passes.rewrites.tiling.region import Region
from bf16lower_passes.transforms.attention.fused.evaluation import (
    Arrays,
    Evaluation,
    NotComputable,
    needed_for,
)
from bf16lower_passes.transforms.attention.fused.masks import Pattern, Patterns
from bf16lower_passes.transforms.attention.fused.operands import (
    Operands,
    feature_axis,
    labels,
    sort_operands,
)

# The queries and keys of each trial, and the spread and the mean of its scaled scores.
_TRIALS = ((5, 7, 1.0, 0), (6, 4, 0.05, 0), (3, 9, 12.0, 0), (4, 5, 1.0, 500), (4, 5, 1.0, -500))
_TOLERANCE = 1e-9
_HIDDEN_BY = -8000.0  # The least that a mask must take from a score. It admits -1e4.
_BRANCHING = frozenset({"maximum", "minimum", "abs", "compare", "is_finite"})


class Mismatch(Exception):
    """Its text says how the region differs from what a kernel computes."""


@dataclass(frozen=True)
class Match:
    """A region, as a call of a fused kernel."""

    operands: Operands
    scale: float
    window: int | None  # As in `Pattern`.
    # Which of the output and the gradients of the queries, keys and values each result is.
    results: dict[Part, int]


def match(
    program: Program,
    region: Region,
    recipe: Recipe,
    results: list[Part],
    grid: Grid,
    patterns: Patterns,
) -> Match:
    """`recipe` cuts every axis of the scores. Raises `Mismatch`."""
    members = {p: how for p, how in recipe.items() if how and how.node in region.members}
    read = [(how.node, part) for how in members.values() for part in how.inputs]
    read = [(node, part) for node, part in read if part not in members]
    of_scores = next(how.inputs for p, how in members.items() if p.value is region.scores)
    # The first part of each array is then the one that is ready in time for the kernel.
    positions = {node: position for position, node in enumerate(region.in_order(program))}
    read.sort(key=lambda pair: positions[pair[0]])
    arrays = [part for node, part in read if node.role is Role.CONTRACTION]
    operands = sort_operands(program, arrays, of_scores, grid)
    if operands is None or any(feature_axis(part) is None for part in results):
        raise Mismatch("it gives or reads more than a kernel does")
    if any(_branches(region, how.node) for how in members.values()):
        raise Mismatch("it clips or ranks its scores")
    try:
        others = (part for node, part in read if node.role is not Role.CONTRACTION)
        found = {part: patterns.of(recipe, part, grid) for part in others}
    except NotComputable:
        raise Mismatch("it reads a mask, bias or the like that the pass cannot compute") from None
    sides = {part: pattern for part, pattern in found.items() if pattern}
    windows = {pattern.window for pattern in sides.values()} - {None}
    if len(sides) < len(found) or len(windows) > 1:
        raise Mismatch("its mask or bias is not the causal mask, or a window of that")
    steps = needed_for(recipe, results, dict.fromkeys([*arrays, *sides]))
    experiment = _Experiment(region, steps, operands, sides, grid)
    try:
        scale, kinds = experiment.conclude(results)
    except NotComputable:
        raise Mismatch("it does more to its scores than scale and mask them") from None
    return Match(operands, scale, next(iter(windows), None), kinds)


def _branches(region: Region, node: Node) -> bool:
    """Whether `node` may act only on scores that no trial has. A maximum's gradient tests ==."""
    if node.role is Role.CAST:
        return node.inputs[0].is_float and not node.output.is_float
    if node.name == "compare" and "EQ" in str(node.attribute("comparison_direction")):
        return False
    return node.name in _BRANCHING and region.is_large(node.output)


class _Experiment:
    def __init__(
        self,
        region: Region,
        recipe: Recipe,
        operands: Operands,
        sides: dict[Part, Pattern],
        grid: Grid,
    ) -> None:
        self._region, self._recipe, self._operands = region, recipe, operands
        self._sides, self._grid = sides, grid
        self._random = np.random.default_rng(0)
        self._batch = [
            axis
            for axis, size in enumerate(grid.shape)
            if size > 1 and axis not in (grid.queries, grid.keys)
        ]

    def conclude(self, results: list[Part]) -> tuple[float, dict[Part, int]]:
        """The scale, and what each result is."""
        scale = self._scale()
        candidates = {part: {0, 1, 2, 3} for part in results}
        for queries, keys, spread, mean in _TRIALS:
            arrays, given, mask = self._run(queries, keys, spread / scale, mean / scale)
            expected = _plain_form(*given, scale=scale, mask=mask)
            for part, kinds in candidates.items():
                got = self._in_order(part, arrays[part])
                kinds &= {n for n, want in enumerate(expected) if _is_close(got, want)}
        if not all(candidates.values()):
            raise Mismatch("its results are not a kernel's, on random inputs")
        return scale, {part: min(kinds) for part, kinds in candidates.items()}

    def _scale(self) -> float:
        """From what the first exponential makes of the last row, which sees every key."""
        arrays, _, mask = self._run(4, 6, 1.0)
        hows = (how for how in self._recipe.values() if how and how.node in self._region.members)
        softmax = next((how for how in hows if how.node.name == "exponential"), None)
        if softmax is None or not labels(softmax.inputs[0]) >= {
            self._grid.queries,
            self._grid.keys,
        }:
            raise NotComputable
        scores = next(part for part in self._recipe if part.value is self._region.scores)
        before, after = (self._in_order(p, arrays[p]) for p in (scores, softmax.inputs[0]))
        if not np.all(after[..., ~mask] < _HIDDEN_BY):
            raise Mismatch("its mask only lowers the scores")
        with np.errstate(all="ignore"):
            scale = (np.diff(after[..., -1, :2]) / np.diff(before[..., -1, :2])).flat[0]
        if not 0 < scale < np.inf:
            raise NotComputable
        return float(f"{scale:.12g}")

    def _run(
        self, queries: int, keys: int, spread: float, mean: float = 0
    ) -> tuple[Arrays, list[np.ndarray], np.ndarray]:
        """Every part; the four arrays, as [batch axes, length, size]; and the mask."""
        grid, operands = self._grid, self._operands
        sizes = dict.fromkeys(self._batch, 2) | {grid.queries: queries, grid.keys: keys}
        evaluation = Evaluation(sizes, {}, is_ideal=True)
        mask = np.ones((queries, keys), bool)
        if any(pattern.window for pattern in self._sides.values()):
            mask[:-1, 1:] = self._random.random((queries - 1, keys - 1)) < 0.6
            mask[0, -1] = False
        given: Arrays = {}
        for part, pattern in self._sides.items():
            array = np.full([1] * len(part.axes), pattern.seen)
            if pattern.window:
                square = np.where(mask, pattern.seen, pattern.hidden)
                array = _onto(part, square, [grid.queries, grid.keys])
            given[part] = array.astype(np.float64) if part.value.is_float else array
        drawn: dict[Part, np.ndarray] = {}
        groups = (operands.queries, operands.keys, operands.values, operands.cotangent)
        for group in filter(None, groups):
            if group[0] not in drawn:
                shape = self._in_order(group[0], np.empty(evaluation.shape(group[0]))).shape
                array = self._random.standard_normal(shape)
                if group is operands.queries:
                    array *= spread / np.sqrt(shape[-1])
                    array[..., 0] += mean
                elif group is operands.keys and mean:
                    array[..., 0] = 1
                drawn[group[0]] = array
                for part in group:
                    given[part] = _onto(part, drawn[group[0]], self._axes_of(part))
        four = [drawn[group[0]] for group in groups if group]
        return evaluation.run(self._recipe, given), four, mask

    def _axes_of(self, part: Part) -> list[int | None]:
        """The order in which the plain form has them. None is the feature axis."""
        lengths = [axis for axis in (self._grid.queries, self._grid.keys) if axis in part.axes]
        return [*self._batch, *lengths, *[None] * (len(lengths) == 1)]

    def _in_order(self, part: Part, array: np.ndarray) -> np.ndarray:
        at = [_position(part, axis) for axis in self._axes_of(part)]
        present = [each for each in at if each is not None]
        ordered = np.moveaxis(array, present, range(len(present)))
        return ordered.reshape([1 if each is None else array.shape[each] for each in at])


def _position(part: Part, axis: int | None) -> int | None:
    if axis is None:
        return feature_axis(part)
    return part.axes.index(axis) if axis in part.axes else None


def _onto(part: Part, array: np.ndarray, axes: list[int | None]) -> np.ndarray:
    """`array`, which has `axes`, arranged as `part` is."""
    sizes = {_position(part, axis): size for axis, size in zip(axes, array.shape, strict=True)}
    order = sorted(range(len(axes)), key=lambda n: _position(part, axes[n]) or 0)
    return array.transpose(order).reshape([sizes.get(at, 1) for at in range(len(part.axes))])


def _plain_form(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    *cotangent: np.ndarray,
    scale: float,
    mask: np.ndarray,
) -> list[np.ndarray]:
    """The output and, given its cotangent, the three gradients."""
    scores = np.where(mask, scale * q @ k.swapaxes(-1, -2), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    if not cotangent or cotangent[0].shape[-1] != v.shape[-1]:
        return [weights @ v]
    pulled = cotangent[0] @ v.swapaxes(-1, -2)
    pulled = scale * weights * (pulled - (weights * pulled).sum(-1, keepdims=True))
    shared = tuple(axis for axis in range(k.ndim - 2) if k.shape[axis] == 1)
    by_key = (pulled.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ cotangent[0])
    return [weights @ v, pulled @ k, *(each.sum(shared, keepdims=True) for each in by_key)]


def _is_close(got: np.ndarray, want: np.ndarray) -> bool:
    return got.shape == want.shape and bool(
        np.all(np.abs(got - want) <= _TOLERANCE * np.abs(want).max())
    )
