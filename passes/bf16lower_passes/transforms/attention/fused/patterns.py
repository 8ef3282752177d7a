"""Tell whether a mask is the causal one, or a window of that, by computing every element."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from bf16lower_passes.rewrites.tiling.loop import Grid
from bf16lower_passes.rewrites.tiling.recipe import Part, Recipe
from bf16lower_passes.transforms.attention.fused.evaluation import (
    Evaluation,
    NotComputable,
    needed_for,
)

_ELEMENTS_AT_A_TIME = 2**22


@dataclass(frozen=True)
class Pattern:
    """An array that has one value where a query sees a key, and one where it does not."""

    window: int | None  # A query sees this many keys, the last being its own. None for all keys.
    seen: np.generic
    hidden: np.generic


Known = dict[Hashable, Pattern | None]


class Patterns:
    """For one region. Each layer computes its mask anew, so they share what is `known`."""

    def __init__(self, grid: Grid, known: Known) -> None:
        self._grid, self._known = grid, known

    def of(self, recipe: Recipe, part: Part) -> Pattern | None:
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


def _pattern(recipe: Recipe, part: Part, grid: Grid) -> Pattern | None:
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
    return Pattern(window, seen, hidden)
