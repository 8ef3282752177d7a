"""Build the loop that runs a recipe on each tile, and joins the tiles' results."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.graph import combiner
from bf16lower_passes.ir.nodes import Node, Place, Value
from bf16lower_passes.ir.op_table import HALF
from bf16lower_passes.rewrites.loops import counted_loop
from bf16lower_passes.rewrites.tiling.recipe import Part, Recipe, Window, emit


@dataclass(frozen=True)
class Grid:
    """How a large value is divided. Its rows are attention's queries, and its columns the keys."""

    shape: tuple[int, ...]
    queries: int
    keys: int
    sizes: Mapping[int, int]  # Of a tile, along the rows and each batch or head axis that is cut.
    # Whether each cut axis of every value is divided into as many equal units as `shape` says.
    is_in_units: bool = False

    @property
    def rows(self) -> int:
        return self.sizes[self.queries]


class OpenLoop(NamedTuple):
    """A loop over tiles, whose body is yet to be written."""

    inside: Place
    number: Value  # Counts the tiles.
    block: Value  # Counts them along the rows.
    window: Window
    carries: list[Node]


class TileLoop:
    """Computes `results` whole, a tile at a time."""

    def __init__(self, program: Program, recipe: Recipe, results: list[Part], grid: Grid) -> None:
        self._program, self._recipe, self._results, self._grid = program, recipe, results, grid
        self._is_added = False

    def build(self, place: Place, onto: Sequence[Value] = ()) -> list[Value]:
        """If there are arrays `onto`, the results are added to those, in their memory."""
        program, grid, self._is_added = self._program, self._grid, bool(onto)
        totals = list(onto) or [self._blank(place, part) for part in self._results]
        blocks, rest = divmod(grid.shape[grid.queries], grid.rows)
        totals = self._whole_tiles(place, totals, range(blocks))
        if rest:
            totals = self._loop(place, totals, range(blocks, blocks + 1), rest)
        pairs = zip(totals, self._results, strict=True)
        return [program.convert(place, total, part.value.dtype) for total, part in pairs]

    def _whole_tiles(self, place: Place, totals: list[Value], blocks: range) -> list[Value]:
        return self._loop(place, totals, blocks, self._grid.rows)

    def _joining_op(self, part: Part) -> str | None:
        """What combines the tiles that fall on the same elements of a result, if several do."""
        instruction = self._recipe[part]
        assert instruction is not None
        if instruction.combined.isdisjoint(self._grid.sizes):
            return "add" if self._is_added else None
        return combiner(instruction.node) if instruction.node.name == "reduce" else "add"

    def _blank(self, place: Place, part: Part) -> Value:
        value, joining = part.value, self._joining_op(part)
        if joining not in (None, "add"):
            return self._program.broadcast(place, value.producer.inputs[1], value.shape)
        dtype = "f32" if joining and value.dtype in HALF else value.dtype
        return self._program.broadcast(place, self._program.zeros(place, (), dtype), value.shape)

    def _loop(self, place: Place, totals: list[Value], blocks: range, rows: int) -> list[Value]:
        loop = self._open(place, totals, blocks, rows)
        computed = self._tile(loop.inside, loop.window)
        return self._join(loop, [computed[part] for part in self._results])

    def _open(self, place: Place, carried: list[Value], blocks: range, rows: int) -> OpenLoop:
        program, grid = self._program, self._grid
        batch = {a: grid.shape[a] // n for a, n in sorted(grid.sizes.items()) if a != grid.queries}
        counts = batch | {grid.queries: len(blocks)}
        inside, number, carries = counted_loop(program, place, math.prod(counts.values()), carried)

        def by(name: str, value: Value, count: int) -> Value:
            return program.apply(inside, name, value, program.integer(inside, count))

        outermost, *others = counts
        indices, left = {}, number
        for axis in reversed(others):
            indices[axis], left = (
                by("remainder", left, counts[axis]),
                by("divide", left, counts[axis]),
            )
        indices[outermost] = left
        if blocks.start:
            indices[grid.queries] = by("add", indices[grid.queries], blocks.start)
        starts = {axis: by("multiply", index, grid.sizes[axis]) for axis, index in indices.items()}
        units = grid.shape if grid.is_in_units else None
        window = Window(starts, {**grid.sizes, grid.queries: rows}, units)
        return OpenLoop(inside, number, indices[grid.queries], window, carries)

    def _join(
        self, loop: OpenLoop, tiles: Sequence[Value], is_right: Value | None = None
    ) -> list[Value]:
        """Take the tiles into the totals. One that is not right will be computed again."""
        program, inside = self._program, loop.inside
        for part, tile, carry in zip(self._results, tiles, loop.carries, strict=True):
            total, corner = carry.outputs[1], loop.window.corner(program, inside, part)
            tile = program.convert(inside, tile, total.dtype)
            if joining := self._joining_op(part):
                before = program.dynamic_slice(inside, total, corner, tile.shape)
                tile = program.apply(inside, joining, before, tile)
                tile = program.apply(inside, "select", is_right, tile, before) if is_right else tile
            program.set_input(carry, 1, program.update_slice(inside, total, tile, corner))
        return [carry.outputs[2] for carry in loop.carries]

    def _tile(self, place: Place, window: Window) -> dict[Part, Value]:
        def read(part: Part) -> Value:
            shape = window.shape(part)
            if shape == part.value.shape:
                return part.value
            corner = window.corner(self._program, place, part)
            return self._program.dynamic_slice(place, part.value, corner, shape)

        return emit(self._program, place, self._recipe, window, read)
