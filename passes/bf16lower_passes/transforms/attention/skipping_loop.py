"""A loop whose tiles visit only the keys that their rows need."""

from collections.abc import Callable

import numpy as np

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Place, Value
from bf16lower_passes.rewrites.kernel_calls import call_kernel
from bf16lower_passes.rewrites.loops import all_hold, switch
from bf16lower_passes.rewrites.tiling import steps
from bf16lower_passes.rewrites.tiling.loop import Grid, TileLoop
from bf16lower_passes.rewrites.tiling.recipe import Part, Recipe, Window
from bf16lower_passes.rewrites.tiling.steps import apply, integer
from bf16lower_passes.transforms.attention.skipping import Limits, Skipping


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
        is_first_try = apply(program, inside, "not", is_retry.outputs[1])
        may_skip = apply(program, inside, "and", is_tame, is_first_try)
        dtypes = [total.dtype for total in totals]
        *tiles, is_right = self._skipping_tile(inside, loop.window, dtypes, loop.block, may_skip)
        program.set_input(is_retry, 1, apply(program, inside, "not", is_right))
        stepped = number.producer.inputs[1]
        following = apply(program, inside, "select", is_right, stepped, number)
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
