"""Build the loop that runs a recipe on each tile, and joins the tiles' results."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.graph import combiner
from bf16lower_passes.ir.marks import Mark
from bf16lower_passes.ir.nodes import Place, Value, tensor
from bf16lower_passes.ir.op_table import HALF
from bf16lower_passes.ir.walks import walk
from bf16lower_passes.rewrites.kernel_calls import call_kernel
from bf16lower_passes.rewrites.tiling import counted_loop
from bf16lower_passes.transforms.attention import steps
from bf16lower_passes.transforms.attention.recipe import Part, Recipe, Window, emit
from bf16lower_passes.transforms.attention.skipping import Limits, Skipping
from bf16lower_passes.transforms.attention.steps import apply, integer
from bf16lower_passes.transforms.attention.tile_sizes import Grid


class TileLoop:
    """Computes `results` whole, a tile at a time."""

    def __init__(self, program: Program, recipe: Recipe, results: list[Part], grid: Grid) -> None:
        self._program, self._recipe, self._results, self._grid = program, recipe, results, grid

    def build(self, place: Place, skipping: Skipping | None) -> list[Value]:
        program, grid = self._program, self._grid
        totals = [self._blank(place, part) for part in self._results]
        blocks, rest = divmod(grid.shape[grid.queries], grid.rows)
        totals = self._loop(place, totals, range(blocks), grid.rows, skipping)
        if rest:
            totals = self._loop(place, totals, range(blocks, blocks + 1), rest, None)
        pairs = zip(totals, self._results, strict=True)
        return [program.convert(place, total, part.value.dtype) for total, part in pairs]

    def _joining_op(self, part: Part) -> str | None:
        """What combines the tiles that fall on the same elements of a result, if several do."""
        instruction = self._recipe[part]
        assert instruction is not None
        if instruction.combined.isdisjoint(self._grid.sizes):
            return None
        return combiner(instruction.node) if instruction.node.name == "reduce" else "add"

    def _blank(self, place: Place, part: Part) -> Value:
        value, joining = part.value, self._joining_op(part)
        if joining not in (None, "add"):
            return self._program.broadcast(place, value.producer.inputs[1], value.shape)
        dtype = "f32" if joining and value.dtype in HALF else value.dtype
        return self._program.broadcast(place, self._program.zeros(place, (), dtype), value.shape)

    def _loop(
        self, place: Place, totals: list[Value], blocks: range, rows: int, skipping: Skipping | None
    ) -> list[Value]:
        program, grid = self._program, self._grid
        batch = {a: grid.shape[a] // n for a, n in sorted(grid.sizes.items()) if a != grid.queries}
        counts = batch | {grid.queries: len(blocks)}
        flags = [program.splat(place, (), "i1", 0)] if skipping else []
        is_tame = self._all_within(place, skipping.inputs, lambda p: p.value) if skipping else None
        inside, number, carries = counted_loop(
            program, place, math.prod(counts.values()), 1, [*totals, *flags]
        )
        indices, left = {}, number
        for axis, count in reversed(counts.items()):
            indices[axis] = apply(
                program, inside, "remainder", left, integer(program, inside, count)
            )
            left = apply(program, inside, "divide", left, integer(program, inside, count))
        first = integer(program, inside, blocks.start)
        block = indices[grid.queries] = apply(program, inside, "add", indices[grid.queries], first)
        starts = {
            axis: apply(
                program, inside, "multiply", index, integer(program, inside, grid.sizes[axis])
            )
            for axis, index in indices.items()
        }
        window = Window(starts, {**grid.sizes, grid.queries: rows})
        dtypes = [total.dtype for total in totals]
        is_right = None
        if skipping and is_tame:
            # A tile that breaks the proof's assumptions runs a second time, with every key.
            is_first_try = apply(program, inside, "not", carries[-1].outputs[1])
            may_skip = apply(program, inside, "and", is_tame, is_first_try)
            *tiles, is_right = self._skipping_tile(
                inside, window, dtypes, skipping, block, may_skip
            )
            program.set_input(carries.pop(), 1, apply(program, inside, "not", is_right))
            stepped = number.producer.inputs[1]
            program.set_input(
                number.producer, 1, apply(program, inside, "select", is_right, stepped, number)
            )
        else:
            computed = self._tile(inside, window)
            tiles = [computed[part] for part in self._results]
        for part, tile, carry in zip(self._results, tiles, carries, strict=True):
            total, corner = carry.outputs[1], window.corner(program, inside, part)
            tile = program.convert(inside, tile, total.dtype)
            if joining := self._joining_op(part):
                before = steps.dynamic_slice(program, inside, total, corner, tile.shape)
                tile = apply(program, inside, joining, before, tile)
                tile = (
                    apply(program, inside, "select", is_right, tile, before) if is_right else tile
                )
            program.set_input(carry, 1, steps.update_slice(program, inside, total, tile, corner))
        return [carry.outputs[2] for carry in carries]

    def _tile(self, place: Place, window: Window) -> dict[Part, Value]:
        def read(part: Part) -> Value:
            shape = window.shape(part)
            if shape == part.value.shape:
                return part.value
            corner = window.corner(self._program, place, part)
            return steps.dynamic_slice(self._program, place, part.value, corner, shape)

        return emit(self._program, place, self._recipe, window, read)

    def _skipping_tile(
        self,
        place: Place,
        window: Window,
        dtypes: list[str],
        skipping: Skipping,
        block: Value,
        may_skip: Value,
    ) -> list[Value]:
        """The tile's results, from only the keys that its rows need, and whether they are right."""
        program, keys = self._program, self._grid.keys
        length = self._grid.shape[keys]
        widths = sorted({*skipping.widths, length})

        def for_block(numbers: list[int]) -> Value:
            table = program.constant(place, np.array(numbers, np.int32))
            entry = steps.dynamic_slice(program, place, table, [block], (1,))
            return program.reshape(place, entry, ())

        start = for_block(skipping.starts) if any(skipping.starts) else integer(program, place, 0)
        chosen = for_block([widths.index(width) for width in skipping.widths])
        widest = integer(program, place, len(widths) - 1)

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
                    tile = steps.update_slice(program, inside, blank, tile, corner)
                tiles.append(tile)
            return [*tiles, self._all_within(inside, skipping.rows if is_cut else {}, computed.get)]

        shapes = [*map(window.shape, self._results), ()]
        index = apply(program, place, "select", may_skip, chosen, widest)
        results = list(zip(shapes, [*dtypes, "i1"], strict=True))
        return _switch(program, place, index, len(widths), results, branch)

    def _all_within(
        self, place: Place, limits: Limits, value_of: Callable[[Part], Value | None]
    ) -> Value:
        from bf16lower_kernels.limits import is_within

        program = self._program
        holds = program.splat(place, (), "i1", 1)
        for value, (low, high) in {value_of(part): pair for part, pair in limits.items()}.items():
            assert value is not None
            (within,) = call_kernel(program, place, is_within, [value], low=low, high=high)
            for flag in walk([within], lambda v: [i for i in v.producer.inputs if i.dtype == "i1"]):
                if flag.producer.name == "compare":
                    program.mark(flag.producer, Mark.SHORTCUT)
            holds = apply(program, place, "and", holds, within)
        return holds


def _switch(
    program: Program,
    place: Place,
    index: Value,
    count: int,
    results: Sequence[tuple[steps.Shape, str]],
    build: Callable[[Place, int], list[Value]],
) -> list[Value]:
    """A `case` with `count` branches, each of which `build` fills."""

    def empty(region: ir.Region) -> None:
        with ir.InsertionPoint(region.blocks.append()):
            stablehlo.return_([index.handle] * len(results))

    types = [tensor(shape, dtype) for shape, dtype in results]
    with place.location:
        node = program.create(place, "case", [index], types, regions=[empty] * count)
    for number, body in enumerate(node.regions):
        inside = Place(ir.InsertionPoint(body.terminator.op), body, place.location)
        for link, value in zip(node.links, build(inside, number), strict=True):
            program.set_input(link, number, value)
    return [link.output for link in node.links]
