"""Prove which tiles a mask empties, so that skipping them changes no result.

The proof is by interval arithmetic on the program's own ops. It assumes that the arrays which a
tile reads are finite and not huge, and that each row has a key which is not masked. The tiled
program tests both as it runs, and computes every key of a tile that fails.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.graph import combiner
from bf16lower_passes.ir.nodes import Place, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.semantics import splat_value
from bf16lower_passes.ir.walks import upstream, with_roles
from bf16lower_passes.rewrites.kernel_calls import call_kernel
from bf16lower_passes.rewrites.loops import all_hold, switch
from bf16lower_passes.rewrites.tiling.loop import Grid, TileLoop
from bf16lower_passes.rewrites.tiling.recipe import Instruction, Part, Recipe, Window
from bf16lower_passes.transforms.attention import intervals
from bf16lower_passes.transforms.attention.intervals import Interval, between

# Bounds on the arrays to try. A mask that only adds -1e9 or -1e4 needs one of the tighter ones.
_INPUT_BOUNDS = (2.0**30, 2.0**10, 2.0**4)
MOST_WIDTHS = 4  # Of the keys that tiles visit. Each is a copy of a tile's ops to compile.
_ROW_BOUND = 2.0**60
_SUM_OF_WEIGHTS = (2.0**-20, 2.0**40)
_MASKED_SCORE = -256.0  # Half of this is still enough for an exponential to vanish.

Limits = dict[Part, tuple[float, float]]


@dataclass(frozen=True)
class Skipping:
    """The keys that each block of rows needs, as long as values keep within their limits."""

    starts: list[int]
    widths: list[int]
    inputs: Limits  # Tested once.
    rows: Limits  # Tested in each tile.


def find_skipping(recipe: Recipe, results: Sequence[Part], grid: Grid) -> Skipping | None:
    length = grid.shape[grid.keys]
    for bound in _INPUT_BOUNDS:
        proof = _Proof(grid, bound)
        with np.errstate(all="ignore"):
            is_empty = proof.empty_tiles(recipe, results)
        spans = []
        for row in is_empty:
            needed = np.flatnonzero(~row) * grid.rows
            spans.append((needed[0], needed[-1] + grid.rows) if needed.size else (0, length))
        needs = [int(min(end, length) - start) for start, end in spans]
        ranked = sorted(needs)
        offered = [
            ranked[-(-len(ranked) * n // MOST_WIDTHS) - 1] for n in range(1, MOST_WIDTHS + 1)
        ]
        widths = [next(width for width in offered if width >= need) for need in needs]
        if min(widths) < length:
            starts = [int(min(a, length - w)) for (a, _), w in zip(spans, widths, strict=True)]
            return Skipping(starts, widths, proof.inputs, proof.rows)
    return None


class _Proof:
    def __init__(self, grid: Grid, bound: float) -> None:
        self.inputs: Limits = {}
        self.rows: Limits = {}
        self._grid, self._bound = grid, bound
        self._edges = {a: np.arange(0, grid.shape[a], grid.rows) for a in (grid.queries, grid.keys)}
        self._is_empty = np.ones([len(edges) for edges in self._edges.values()], bool)

    def empty_tiles(self, recipe: Recipe, results: Sequence[Part]) -> Any:
        """For each block of rows and of keys: whether it adds nothing to any result."""
        known: dict[Part, Interval] = {}
        for part, instruction in recipe.items():
            if instruction is None or instruction.node.role is Role.CONSTANT:
                known[part] = self._of_array(part)
            else:
                known[part] = self._of_op(part, instruction, [known[p] for p in instruction.inputs])
        for part in results:
            if self._grid.keys in part.axes:
                self._is_empty &= known[part].is_zero()
        return self._is_empty

    def _of_op(self, part: Part, instruction: Instruction, inputs: list[Interval]) -> Interval:
        node, dtype = instruction.node, part.value.dtype
        if node.role is Role.IOTA:
            return intervals.in_format(self._positions(part), dtype)
        result = intervals.evaluate(node, dtype, inputs)
        if self._grid.keys not in instruction.combined:
            return result
        if node.role is Role.CONTRACTION:
            self._is_empty &= result.is_zero()
            return intervals.anything(dtype)
        terms, how = inputs[0], combiner(node)
        if how == "maximum" and part.value.is_float:
            is_masked = terms.high < _MASKED_SCORE
            self._is_empty &= is_masked
            highest = np.max(np.where(is_masked, terms.high, -np.inf))
            limits = (max(float(highest) / 2, -_ROW_BOUND), _ROW_BOUND)
        elif how == "add" and part.value.is_float:
            self._is_empty &= terms.is_zero()
            is_positive = np.all(terms.low >= 0) or _are_weights(node.inputs[0])
            limits = _SUM_OF_WEIGHTS if is_positive else (-_ROW_BOUND, _ROW_BOUND)
        else:
            self._is_empty &= terms.is_zero() & (how in ("add", "or"))
            return intervals.anything(dtype)
        self.rows[part] = limits
        return between(*limits)

    def _positions(self, part: Part) -> Interval:
        at = part.value.producer.attribute("iota_dimension").value
        axis, size = part.axes[at], part.value.shape[at]
        if axis is None or axis not in self._edges:
            return between(0, size - 1)
        first = self._edges[axis].reshape((-1, 1) if axis == self._grid.queries else (1, -1))
        return between(first, np.minimum(first + self._grid.rows, self._grid.shape[axis]) - 1)

    def _of_array(self, part: Part) -> Interval:
        value = part.value
        if value.producer.role is Role.CONSTANT:
            if (number := splat_value(value.producer)) is not None:
                number = float(bool(number)) if value.dtype == "i1" else number
                return intervals.in_format(between(number, number), value.dtype)
            if (table := constant_elements(value)) is not None:
                return between(*(self._per_tile(part, table, f) for f in (np.minimum, np.maximum)))
        if not value.is_float:
            return intervals.anything(value.dtype)
        self.inputs[part] = (-self._bound, self._bound)
        return between(*self.inputs[part])

    def _per_tile(self, part: Part, table: np.ndarray, extreme: np.ufunc) -> Any:
        others = tuple(at for at, axis in enumerate(part.axes) if axis not in self._edges)
        table = extreme.reduce(table, others)
        axes = [axis for axis in part.axes if axis in self._edges]
        for at, axis in enumerate(axes):
            used = table.take(range(self._grid.shape[axis]), at)  # A mask may be a table's corner.
            table = extreme.reduceat(used, self._edges[axis], at)
        table = table.T if axes[:1] == [self._grid.keys] else table
        return table.reshape([len(e) if axis in axes else 1 for axis, e in self._edges.items()])


def _are_weights(terms: Value) -> bool:
    behind = upstream([terms], with_roles({Role.LAYOUT, Role.CAST, Role.SELECT}))
    return any(value.producer.name == "exponential" for value in behind)


def constant_elements(constant: Value) -> np.ndarray | None:
    attribute = constant.producer.attribute("value")
    is_readable = constant.dtype in ("i1", "i32", "f32")
    return (
        np.asarray(attribute)
        if is_readable and isinstance(attribute, ir.DenseElementsAttr)
        else None
    )


# A loop whose tiles visit only the keys that their rows need.


class SkippingLoop(TileLoop):
    """A tile loop that leaves out the tiles which are masked whole."""

    def __init__(
        self, program: Program, recipe: Recipe, results: list[Part], grid: Grid, skipping: Skipping
    ) -> None:
        super().__init__(program, recipe, results, grid)
        self._skipping = skipping

    def _whole_tiles(self, place: Place, totals: list[Value], blocks: range) -> list[Value]:
        program, skipping = self._program, self._skipping
        is_tame = self._all_within(place, skipping.inputs, lambda part: part.value)
        carried = [*totals, program.splat(place, (), "i1", 0)]
        loop = self._open(place, carried, blocks, self._grid.rows)
        inside, number, (*carries, is_retry) = loop.inside, loop.number, loop.carries
        # A tile that breaks the proof's assumptions runs a second time, with every key.
        is_first_try = program.apply(inside, "not", is_retry.outputs[1])
        may_skip = program.apply(inside, "and", is_tame, is_first_try)
        dtypes = [total.dtype for total in totals]
        *tiles, is_right = self._skipping_tile(inside, loop.window, dtypes, loop.block, may_skip)
        program.set_input(is_retry, 1, program.apply(inside, "not", is_right))
        stepped = number.producer.inputs[1]
        following = program.apply(inside, "select", is_right, stepped, number)
        program.set_input(number.producer, 1, following)
        return self._join(loop._replace(carries=carries), tiles, is_right)

    def _skipping_tile(
        self,
        place: Place,
        window: Window,
        dtypes: list[str],
        block: Value,
        may_skip: Value,
    ) -> list[Value]:
        """The tile's results, from only the keys that its rows need, and whether they are right."""
        program, keys, skipping = self._program, self._grid.keys, self._skipping
        length = self._grid.shape[keys]
        widths = sorted({*skipping.widths, length})

        def for_block(numbers: list[int]) -> Value:
            table = program.constant(place, np.array(numbers, np.int32))
            entry = program.dynamic_slice(place, table, [block], (1,))
            return program.reshape(place, entry, ())

        start = for_block(skipping.starts) if any(skipping.starts) else program.integer(place, 0)
        chosen = for_block([widths.index(width) for width in skipping.widths])
        widest = program.integer(place, len(widths) - 1)

        def branch(inside: Place, number: int) -> list[Value]:
            is_cut = widths[number] < length
            narrowed = Window(
                {**window.starts, keys: start}, {**window.sizes, keys: widths[number]}
            )
            computed, tiles = self._tile(inside, narrowed if is_cut else window), []
            for part, dtype in zip(self._results, dtypes, strict=True):
                tile = program.convert(inside, computed[part], dtype)
                if tile.shape != window.shape(part):
                    zero = program.zeros(inside, (), dtype)
                    blank = program.broadcast(inside, zero, window.shape(part))
                    corner = Window({keys: start}, {}).corner(program, inside, part)
                    tile = program.update_slice(inside, blank, tile, corner)
                tiles.append(tile)
            return [*tiles, self._all_within(inside, skipping.rows if is_cut else {}, computed.get)]

        shapes = [*map(window.shape, self._results), ()]
        index = program.apply(place, "select", may_skip, chosen, widest)
        results = list(zip(shapes, [*dtypes, "i1"], strict=True))
        return switch(program, place, index, len(widths), results, branch)

    def _all_within(
        self, place: Place, limits: Limits, value_of: Callable[[Part], Value | None]
    ) -> Value:
        from bf16lower_kernels.limits import is_within

        program, tests = self._program, list[Value]()
        for value, (low, high) in {value_of(part): pair for part, pair in limits.items()}.items():
            assert value is not None
            tests += call_kernel(program, place, is_within, [value], low=low, high=high)
        return all_hold(program, place, tests)
