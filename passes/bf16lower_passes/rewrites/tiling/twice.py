"""Tile a region twice: for the forward pass, and again, from its inputs, for the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node, Place, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import results_of
from bf16lower_passes.rewrites.stacks import Fetch, Stack, recompute_stacked
from bf16lower_passes.rewrites.tiling import splitting
from bf16lower_passes.rewrites.tiling.loop import Grid, TileLoop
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
    splitting.erase_dead(program, replaced)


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
    """Delete the barriers between stored and recomputed values, since tiling stores none."""
    for link in region.in_order(program):
        if link.role is Role.LINK:
            program.replace(link.output, link.inputs[0])
            splitting.retire(program, link)


def _recipe(
    program: Program, region: Region, layout: Layout, results: list[Value]
) -> tuple[Recipe, list[Part]]:
    square = {layout.grid.queries, layout.grid.keys}

    def is_square(part: Part) -> bool:
        return region.is_large(part.value) or square.issubset(part.axes)

    parts = [member_part(value, layout.cuts) for value in results]
    return plan(program, region, layout.cuts, parts, is_square), parts


# Divide a region's results among loops: one for the forward pass, and one for the backward.

_FARTHEST = 1000  # In ops. A result beyond this gets another loop, and so the search is short.


@dataclass(frozen=True)
class Phase:
    """Results that one loop can compute, since none needs the whole of another."""

    results: list[Value]
    followers: list[Node]  # The ops before the last result that need an earlier one.


def phases(program: Program, region: Region) -> Iterator[Phase]:
    """In order. The caller builds each phase's loop before it asks for the next."""
    pending = {v for node in region.members for v in node.outputs if region.outside_users(v)}
    while pending:
        results: list[Value] = []
        waiting: set[Node] = set()
        passed: list[Node] = []
        count = 0
        for node in _nearby(program, pending, results):
            if node in waiting:
                if node in region.members:
                    break
                passed.append(node)
                waiting.update(_readers(program, node))
            elif ready := [value for value in node.outputs if value in pending]:
                results += ready
                count = len(passed)
                pending.difference_update(ready)
                is_inner = not region.inner.isdisjoint(ready)
                waiting.update(
                    set(_readers(program, node)) - (region.members if is_inner else set())
                )
                if not pending:
                    break
        yield Phase(results, passed[:count])


def _nearby(program: Program, pending: set[Value], results: list[Value]) -> Iterator[Node]:
    """The ops from the first that is pending, until none has added to `results` for a long way."""
    node: Node | None = min((value.producer for value in pending), key=program.rank)
    count = since = 0
    while node is not None and since < _FARTHEST:
        yield node
        node, count, since = node.next, len(results), since + 1 if count == len(results) else 0


def replace_results(program: Program, region: Region, phase: Phase, made: list[Value]) -> None:
    """Use what was `made`, just before the phase's last result, in place of its results."""
    last = phase.results[-1].producer
    for value, new in zip(phase.results, made, strict=True):
        program.replace(value, new, region.outside_users(value))
    for node in phase.followers:
        program.move_before(node, last)


def _readers(program: Program, node: Node) -> Iterable[Node]:
    """`Graph.ops_reading`, but from the index where that is enough, which is much faster."""
    users = [user for value in node.outputs for user in value.users]
    is_plain = all(user.block is node.block and user.role is not Role.LINK for user in users)
    return users if node.outputs and is_plain else program.ops_reading(node)
