"""Run a recipe's ops in NumPy, at compile time.

An array has the rank of its part, and a size of 1 along each axis on which it does not vary.
"""

from __future__ import annotations

import string
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.graph import combiner
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.semantics import NUMPY_DTYPES, UFUNCS, splat_value, ufunc_of
from bf16lower_passes.ir.shardings import CONSTRAINTS
from bf16lower_passes.ir.walks import walk
from bf16lower_passes.rewrites.tiling.loop import Grid
from bf16lower_passes.rewrites.tiling.recipe import Part, Recipe
from bf16lower_passes.transforms.attention.skipping import constant_elements

Arrays = dict[Part, np.ndarray]


class NotComputable(Exception):
    """A part needs an array that is known only at run time, or an op that has no rule here."""


class Evaluation:
    """For the window of the scores that has `sizes` and `starts`. Other axes are whole.

    With `is_ideal`, floats are float64 throughout, as if nothing were rounded.
    """

    def __init__(self, sizes: Mapping[int, int], starts: Mapping[int, int], is_ideal: bool) -> None:
        self._sizes, self._starts, self._is_ideal = sizes, starts, is_ideal

    def shape(self, part: Part) -> tuple[int, ...]:
        pairs = zip(part.axes, part.value.shape, strict=True)
        return tuple(size if axis is None else self._sizes.get(axis, size) for axis, size in pairs)

    def run(self, recipe: Recipe, given: Arrays) -> Arrays:
        """`given`, and every other part of `recipe`."""
        arrays = dict(given)
        with np.errstate(all="ignore"):
            for part, instruction in recipe.items():
                if part not in given:
                    inputs = instruction.inputs if instruction else ()
                    if instruction is None and part.value.producer.role is not Role.CONSTANT:
                        raise NotComputable
                    node = instruction.node if instruction else part.value.producer
                    exact = self._of_op(node, part, inputs, [arrays[each] for each in inputs])
                    arrays[part] = np.asarray(exact).astype(self._dtype(part), copy=False)
        return arrays

    def _dtype(self, part: Part) -> Any:
        name = part.value.dtype
        if part.value.is_float and self._is_ideal:
            return np.float64
        if name not in NUMPY_DTYPES:
            raise NotComputable
        return NUMPY_DTYPES[name]

    def _of_op(
        self, node: Node, part: Part, parts: tuple[Part, ...], inputs: list[np.ndarray]
    ) -> Any:
        name, shape = node.name, self.shape(part)
        if node.role is Role.CONSTANT:
            return self._constant(node, part)
        if name == "iota":
            at = node.attribute("iota_dimension").value
            counted = np.arange(shape[at]) + self._start(part.axes[at])
            return counted.reshape([-1 if axis == at else 1 for axis in range(len(shape))])
        if node.role is Role.LINK or name == "convert" or name in CONSTRAINTS:
            return inputs[0]
        if name == "reduce_precision" and self._is_ideal and _keeps_bf16(node):
            return inputs[0]
        if name == "transpose":
            return inputs[0].transpose(list(node.attribute("permutation")))
        if name == "broadcast_in_dim":
            return _spread(inputs[0], list(node.attribute("broadcast_dimensions")), len(shape))
        if name == "reshape":
            return _reshape(inputs[0], self.shape(parts[0]), shape)
        if name == "slice":
            fields = (node.attribute(field) for field in ("start_indices", "strides"))
            bounds = zip(*fields, shape, inputs[0].shape, strict=True)
            return inputs[0][
                tuple(slice(a, a + s * n, s) if m > 1 else slice(1) for a, s, n, m in bounds)
            ]
        if ufunc := ufunc_of(node):
            return ufunc(*inputs)
        whole = [np.broadcast_to(x, self.shape(p)) for x, p in zip(inputs, parts, strict=True)]
        if name in ("dot", "dot_general"):
            return _dot(node, *whole)
        if name == "reduce" and (how := combiner(node)) in ("add", "maximum", "and", "or"):
            total = UFUNCS[how].reduce(whole[0], tuple(node.attribute("dimensions")))
            return UFUNCS[how](total, inputs[1])
        raise NotComputable

    def _start(self, axis: int | None) -> int:
        return 0 if axis is None else self._starts.get(axis, 0)

    def _constant(self, node: Node, part: Part) -> np.ndarray:
        shape = self.shape(part)
        if (number := splat_value(node)) is not None:
            return np.full([1] * len(shape), number)
        if (table := constant_elements(part.value)) is None:
            raise NotComputable
        starts = map(self._start, part.axes)
        return table[tuple(slice(a, a + n) for a, n in zip(starts, shape, strict=True))]


def needed_for(recipe: Recipe, results: list[Part], given: Mapping[Part, Any]) -> Recipe:
    """The share of `recipe` that computes `results` from what is `given`."""

    def inputs(part: Part) -> tuple[Part, ...]:
        instruction = recipe[part]
        return instruction.inputs if instruction and part not in given else ()

    needed = set(walk(results, inputs))
    return {part: instruction for part, instruction in recipe.items() if part in needed}


def _keeps_bf16(node: Node) -> bool:
    return bool(
        node.attribute("exponent_bits").value >= 8 and node.attribute("mantissa_bits").value >= 7
    )


def _spread(array: np.ndarray, targets: list[int], rank: int) -> np.ndarray:
    sizes = dict(zip(targets, array.shape, strict=True))
    ordered = array.transpose(np.argsort(targets).tolist())
    return ordered.reshape([sizes.get(axis, 1) for axis in range(rank)])


def _reshape(array: np.ndarray, before: tuple[int, ...], after: tuple[int, ...]) -> np.ndarray:
    if array.size == 1:
        return array.reshape([1] * len(after))
    if [n for n in before if n > 1] != [n for n in after if n > 1]:
        return np.broadcast_to(array, before).reshape(after)
    held = iter(m for m, n in zip(array.shape, before, strict=True) if n > 1)
    return array.reshape([next(held) if n > 1 else 1 for n in after])


def _dot(node: Node, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    axes = contraction.dot_axes(node)
    one, other = (
        list(string.ascii_lowercase[: left.ndim]),
        list(string.ascii_uppercase[: right.ndim]),
    )
    for pairs in (axes.batch, axes.contracted):
        for a, b in zip(*pairs, strict=True):
            other[b] = one[a]
    result = [one[a] for a in (*axes.batch[0], *axes.free[0])] + [other[b] for b in axes.free[1]]
    return np.einsum(f"{''.join(one)},{''.join(other)}->{''.join(result)}", left, right)


# Tell whether a mask is the causal one, or a window of that, by computing every element.

_ELEMENTS_AT_A_TIME = 2**22


@dataclass(frozen=True)
class MaskPattern:
    """An array that has one value where a query sees a key, and one where it does not."""

    window: int | None  # A query sees this many keys, the last being its own. None for all keys.
    seen: np.generic
    hidden: np.generic


Known = dict[Hashable, MaskPattern | None]


class MaskPatterns:
    """For one region. Each layer computes its mask anew, so they share what is `known`."""

    def __init__(self, grid: Grid, known: Known) -> None:
        self._grid, self._known = grid, known

    def of(self, recipe: Recipe, part: Part) -> MaskPattern | None:
        """For a part that needs no array of the running program."""
        steps, grid = needed_for(recipe, [part], {}), self._grid
        key = (_fingerprint(steps), grid.shape, grid.queries, grid.keys)
        if key not in self._known:
            try:
                self._known[key] = _pattern(steps, part, grid)
            except NotComputable:
                self._known[key] = None
        return self._known[key]


def _fingerprint(recipe: Recipe) -> Hashable:
    numbers = {part: number for number, part in enumerate(recipe)}
    described = []
    for part, instruction in recipe.items():
        node = instruction.node if instruction else part.value.producer
        attributes = tuple(node.op.attributes[name] for name in node.op.attributes)
        inputs = tuple(numbers[each] for each in instruction.inputs) if instruction else None
        value = part.value
        described.append((node.name, attributes, inputs, part.axes, value.shape, value.dtype))
    return tuple(described)


def _pattern(recipe: Recipe, part: Part, grid: Grid) -> MaskPattern | None:
    queries, keys = grid.shape[grid.queries], grid.shape[grid.keys]

    def rows(start: int, count: int) -> np.ndarray:
        """As [other axes, queries, keys]."""
        evaluation = Evaluation({grid.queries: count}, {grid.queries: start}, is_ideal=False)
        array = evaluation.run(recipe, {})[part][..., None, None]
        spare = {grid.queries: -2, grid.keys: -1}
        at = [part.axes.index(axis) if axis in part.axes else spare[axis] for axis in spare]
        array = np.moveaxis(array, at, [-2, -1])
        return array.reshape(-1, *array.shape[-2:])

    first, last = rows(0, 1)[0, 0], rows(queries - 1, 1)[0, 0]
    seen, hidden = first[0], first[-1]
    window = None if seen == hidden else int(np.sum(last == seen))
    if window is not None and (queries != keys or window < 2):
        return None
    step = max(1, _ELEMENTS_AT_A_TIME // keys)
    for start in range(0, queries, step):
        at, columns = np.arange(start, min(start + step, queries))[:, None], np.arange(keys)
        array = rows(start, len(at))
        if window is None:
            if not np.all(array == seen):
                return None
        elif not np.all(array == np.where((columns <= at) & (columns > at - window), seen, hidden)):
            return None
    return MaskPattern(window, seen, hidden)
