"""Run a region's own ops beside a kernel's plain form, in float64 on small random arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bf16lower_passes.rewrites.tiling.loop import Grid
from bf16lower_passes.rewrites.tiling.recipe import Part, Recipe
from bf16lower_passes.transforms.attention.fused.evaluation import (
    Arrays,
    Evaluation,
    MaskPattern,
    NotComputable,
    needed_for,
)
from bf16lower_passes.transforms.attention.fused.logits import (
    HIDDEN_BY,
    Logits,
    Mismatch,
    Operands,
    feature_axis,
    labels,
)

# The queries and keys of each trial, and the spread and the mean of its scaled scores.
_TRIALS = ((5, 7, 1.0, 0), (6, 4, 0.05, 0), (3, 9, 12.0, 0), (4, 5, 1.0, 500), (4, 5, 1.0, -500))
_TOLERANCE = 1e-9
OFFSETS = 4  # The kind of the offsets' gradient. The next is that of the gated offsets.


class KernelResult(NamedTuple):
    """Which of a kernel's results a region's is: 0 for the output, 1 to 3 for the gradients of the
    queries, keys and values. Those of the offsets may be summed over some axes, and scaled."""

    kind: int
    factor: float = 1


class Experiment:
    """`sides` are the groups of parts that are one mask or bias. Those with no pattern get any
    values, so the conclusion holds for whatever they are at run time.

    Attributes:
        highest_fill: of the values that a `select` puts in a score's place.
    """

    def __init__(
        self,
        recipe: Recipe,
        logits: Logits,
        operands: Operands,
        sides: Sequence[tuple[list[Part], MaskPattern | None]],
        grid: Grid,
    ) -> None:
        self._recipe, self._logits, self._operands = recipe, logits, operands
        self._sides, self._grid = sides, grid
        self._random = np.random.default_rng(0)
        lengths = grid.queries, grid.keys
        self._batch = [a for a, size in enumerate(grid.shape) if size > 1 and a not in lengths]
        self._square: list[int | None] = [*self._batch, *lengths]
        self._open: dict[Part, bool] = {}  # The value of each mask that lets a score by.
        self.highest_fill = -np.inf
        self.scale = self._survey()

    def conclude(self, results: list[Part]) -> dict[Part, KernelResult]:
        candidates: dict[Part, list[KernelResult]] = {}
        for number, (queries, keys, spread, mean) in enumerate((*_TRIALS, _TRIALS[0])):
            has_masked_rows = number == len(_TRIALS)
            evaluation = self._evaluation(queries, keys)
            given = self._draw_sides(evaluation, has_masked_rows)
            four = self._draw_operands(evaluation, given, spread / self.scale, mean / self.scale)
            offsets, gate = self._logits_for(evaluation, given, 0)
            expected = _plain_form(*four, scale=self.scale, offsets=offsets, gate=gate)
            arrays = evaluation.run(needed_for(self._recipe, results, given), given)
            for part in results:
                got = self._in_order(part, arrays[part], self._axes_of(part))
                wanted = self._comparable(part, expected)
                if not number:
                    candidates[part] = [_fitted(kind, got, want) for kind, want in wanted.items()]
                if not (has_masked_rows and np.isnan(got).any()):  # Then any number is better.
                    fits = (
                        r for r in candidates[part] if _is_close(got, r.factor * wanted[r.kind])
                    )
                    candidates[part] = list(fits)
        if not all(candidates.values()):
            raise Mismatch("its results are not a kernel's, on random inputs")
        return {part: found[0] for part, found in candidates.items()}

    def _survey(self) -> float:
        """The scale, from a place at which no mask hides the score."""
        for _ in range(16):
            evaluation = self._evaluation(8, 8)
            given = self._draw_sides(evaluation, has_masked_rows=True)
            (low, gate), (high, _) = (self._logits_for(evaluation, given, x) for x in (0, 1))
            self.highest_fill = max(self.highest_fill, low[~gate].max(initial=-np.inf))
            if not self.highest_fill < HIDDEN_BY:
                raise Mismatch("its mask only lowers the scores")
            if (seen := np.argwhere(gate & (low > HIDDEN_BY))).size:
                break
        else:
            raise NotComputable
        at = tuple(seen[0])
        for (part, *_), pattern in self._sides:
            if pattern is None and part.value.dtype == "i1":
                mask = self._in_order(part, given[part], self._square)
                self._open[part] = bool(np.broadcast_to(mask, low.shape)[at])
        if not 0 < (scale := high[at] - low[at]) < np.inf:
            raise NotComputable
        return float(f"{scale:.12g}")

    def _evaluation(self, queries: int, keys: int) -> Evaluation:
        sizes = dict.fromkeys(self._batch, 2) | {self._grid.queries: queries, self._grid.keys: keys}
        return Evaluation(sizes, {}, is_ideal=True)

    def _logits_for(
        self, evaluation: Evaluation, sides: Arrays, score: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """If every score were `score`; and where the scores count."""
        logits = self._logits
        given = sides | {logits.scores: np.full(evaluation.shape(logits.scores), float(score))}
        arrays = evaluation.run(needed_for(logits.recipe, [logits.part], given), given)
        found = self._in_order(logits.part, arrays[logits.part], self._square)
        gate = np.ones(found.shape, bool)
        for part, opens in logits.gates:
            gate &= self._in_order(part, arrays[part], self._square) == opens
        return found, gate

    def _draw_sides(self, evaluation: Evaluation, has_masked_rows: bool) -> Arrays:
        grid, given = self._grid, Arrays()
        whole = self._in_order_shape(evaluation, self._logits.scores, self._square)
        in_window = self._random.random(whole[-2:]) < 0.6
        in_window[:, 0], in_window[0, -1] = True, False
        for parts, pattern in self._sides:
            shape = self._in_order_shape(evaluation, parts[0], self._square)
            if pattern is not None:
                array = np.where(in_window, pattern.seen, pattern.hidden)
                array = array if pattern.window else array[:1, :1]
                array = array.reshape([1] * len(self._batch) + list(array.shape))
            elif parts[0] in self._open:
                is_open = self._random.random(shape) < 0.7
                if not has_masked_rows:
                    is_open[..., 0] = True
                elif grid.keys in parts[0].axes:
                    is_open[(0,) * (len(shape) - 1)] = False
                array = is_open == self._open[parts[0]]
            else:
                array = self._random.standard_normal(shape)
                array = array if parts[0].value.is_float else array > 0
            for part in parts:
                placed = _onto(part, array, self._square)
                given[part] = placed.astype(np.float64) if part.value.is_float else placed
        return given

    def _draw_operands(
        self, evaluation: Evaluation, given: Arrays, spread: float, mean: float
    ) -> list[np.ndarray]:
        """Add them to `given`, and return them as [batch axes, length, size]."""
        operands, drawn = self._operands, Arrays()
        groups = [*filter(None, (operands.queries, operands.keys, operands.values))]
        groups += filter(None, [operands.cotangent])
        for group in groups:
            if group[0] not in drawn:
                shape = self._in_order_shape(evaluation, group[0], self._axes_of(group[0]))
                array = self._random.standard_normal(shape)
                if group is operands.queries:
                    array *= spread / np.sqrt(shape[-1])
                    array[..., 0] += mean
                elif group is operands.keys and mean:
                    array[..., 0] = 1
                drawn[group[0]] = array
                given |= {part: _onto(part, array, self._axes_of(part)) for part in group}
        return [drawn[group[0]] for group in groups]

    def _comparable(self, part: Part, expected: list[np.ndarray]) -> dict[int, np.ndarray]:
        if feature_axis(part) is not None:
            return dict(enumerate(expected[:OFFSETS]))
        summed = tuple(at for at, axis in enumerate(self._square) if axis not in labels(part))
        return {n: x.sum(summed, keepdims=True) for n, x in enumerate(expected) if n >= OFFSETS}

    def _axes_of(self, part: Part) -> list[int | None]:
        """The order in which the plain form has them. None is the feature axis."""
        if feature_axis(part) is None:
            return self._square
        lengths = [axis for axis in (self._grid.queries, self._grid.keys) if axis in part.axes]
        return [*self._batch, *lengths, None]

    def _in_order_shape(
        self, evaluation: Evaluation, part: Part, axes: list[int | None]
    ) -> tuple[int, ...]:
        return self._in_order(part, np.empty(evaluation.shape(part), bool), axes).shape

    def _in_order(self, part: Part, array: np.ndarray, axes: list[int | None]) -> np.ndarray:
        at = [_position(part, axis) for axis in axes]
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
    offsets: np.ndarray,
    gate: np.ndarray,
) -> list[np.ndarray]:
    """Attention in NumPy: the output and, given its cotangent, the gradients of the queries, keys,
    values, offsets and gated offsets. `KernelResult.kind` indexes that list."""
    with np.errstate(all="ignore"):
        logits = gate * scale * (q @ k.swapaxes(-1, -2)) + offsets
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        weights = np.nan_to_num(weights / weights.sum(-1, keepdims=True))
    if not cotangent or cotangent[0].shape[-1] != v.shape[-1]:
        return [weights @ v]
    pulled = cotangent[0] @ v.swapaxes(-1, -2)
    pulled = weights * (pulled - (weights * pulled).sum(-1, keepdims=True))
    scored = scale * gate * pulled
    shared = tuple(axis for axis in range(k.ndim - 2) if k.shape[axis] == 1)
    by_key = (scored.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ cotangent[0])
    dk, dv = (each.sum(shared, keepdims=True) for each in by_key)
    return [weights @ v, scored @ k, dk, dv, pulled, gate * pulled]


def _fitted(kind: int, got: np.ndarray, want: np.ndarray) -> KernelResult:
    if kind < OFFSETS or got.shape != want.shape or not np.abs(want).max() > _TOLERANCE:
        return KernelResult(kind)
    factor: Any = (got * want).sum() / (want * want).sum()
    return KernelResult(kind, float(f"{factor:.12g}"))


def _is_close(got: np.ndarray, want: np.ndarray) -> bool:
    return got.shape == want.shape and bool(
        np.all(np.abs(got - want) <= _TOLERANCE * np.abs(want).max())
    )
