"""Tile a region twice: for the forward pass, and again, from its inputs, for the backward pass."""

from collections.abc import Callable
from dataclasses import dataclass

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node, Place, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import results_of
from bf16lower_passes.rewrites.stacks import Fetch, Stack, recompute_stacked
from bf16lower_passes.rewrites.tiling import steps
from bf16lower_passes.rewrites.tiling.loop import Grid, TileLoop
from bf16lower_passes.rewrites.tiling.phases import phases, replace_results
from bf16lower_passes.rewrites.tiling.recipe import Part, Recipe, Window, emit, member_part, plan
from bf16lower_passes.rewrites.tiling.region import Cut, Region

MakeLoop = Callable[[Program, Recipe, list[Part], Grid], TileLoop]


@dataclass(frozen=True)
class Layout:
    """How a region is to be tiled."""

    grid: Grid
    cuts: dict[int, Cut]  # By axis of the scores. The keys are there only if they can be skipped.


def tile(program: Program, region: Region, layout: Layout, make: MakeLoop = TileLoop) -> None:
    replaced = results_of(region.in_order(program))
    for phase in phases(program, region):
        recipe, parts = _recipe(program, region, layout, phase.results)
        place = Place.before(phase.results[-1].producer)
        totals = make(program, recipe, parts, layout.grid).build(place)
        replace_results(program, region, phase, totals)
    steps.erase_dead(program, replaced)


def unstack(program: Program, region: Region, layout: Layout, stacks: list[Stack]) -> list[Node]:
    """Where a `scan` stacks masks, or what a tile computes, stack their inputs instead.

    Returns the products that now make the scores again, in a backward loop.
    """
    ends = [value for value in results_of(region.members) if value not in region.inner]
    recipe, _ = _recipe(program, region, layout, ends)
    computed = {part.value for part, how in recipe.items() if how}.difference(ends) | region.derived
    products: list[Node] = []

    def is_wanted(value: Value) -> bool:
        return value in computed or _lengths(value) == _lengths(region.scores)

    def rebuild(place: Place, values: list[Value], fetch: Fetch) -> list[Value]:
        results = list(map(Part.whole, values))
        recipe = plan(program, region, {}, results, lambda part: is_wanted(part.value))
        copies = emit(program, place, recipe, Window({}, {}), lambda part: fetch(part.value))
        products.extend(copies[part].producer for part in recipe if part.value is region.scores)
        return [copies[part] for part in results]

    dropped = [stack for stack in stacks if is_wanted(stack.saved) or is_wanted(stack.row)]
    recompute_stacked(program, stacks, dropped, rebuild)
    return products


def _lengths(value: Value) -> list[int]:
    return sorted(size for size in value.shape if size > 1)


def remove_barriers(program: Program, region: Region) -> None:
    """They keep a stored value apart from its recomputation, and nothing is stored now."""
    for link in region.in_order(program):
        if link.role is Role.LINK:
            program.replace(link.output, link.inputs[0])
            steps.retire(program, link)


def _recipe(
    program: Program, region: Region, layout: Layout, results: list[Value]
) -> tuple[Recipe, list[Part]]:
    square = {layout.grid.queries, layout.grid.keys}

    def is_square(part: Part) -> bool:
        return region.is_large(part.value) or square.issubset(part.axes)

    parts = [member_part(value, layout.cuts) for value in results]
    return plan(program, region, layout.cuts, parts, is_square), parts
