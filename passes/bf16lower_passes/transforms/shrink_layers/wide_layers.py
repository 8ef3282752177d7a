"""Compute a wide hidden layer a few rows at a time, and again for its gradient."""

from bf16lower_passes.analysis.memory import Room, Work
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.rewrites.copies import record_recomputed
from bf16lower_passes.rewrites.stacks import stacks_of
from bf16lower_passes.rewrites.tiling.loop import Grid
from bf16lower_passes.rewrites.tiling.region import Region, makes_scores
from bf16lower_passes.rewrites.tiling.twice import Layout, remove_barriers, tile, unstack

_FEWEST_TILES = 4
_FEWEST_ROWS = 256  # Each tile reads the weights, and adds to all of their gradient.


@exact(Rewrite.LAYER_TILES)
def tile_wide_layers(program: Program, products: list[Node], room: Room) -> None:
    largest, work = room.largest_array, Work(program)
    pending = [node for node in products if 4 * node.output.size > largest and makes_scores(node)]
    seen: set[Node] = set()
    for head in pending:  # It grows by the layers that a backward loop now computes.
        if head in seen or not head.outputs:
            continue
        region, stacks = Region.around(head.output), stacks_of(program, head.block)
        seen |= region.roots
        is_hidden = any(node.role is Role.CONTRACTION for node in region.members - region.roots)
        if not is_hidden or _leaves(region, {stack.write for stack in stacks}):
            continue
        if (layout := _by_rows(region, largest)) is None:
            continue
        pending += unstack(program, region, layout, stacks) if stacks else []
        remove_barriers(program, region)
        region = Region.around(head.output)
        if (layout := _by_rows(region, largest)) is not None:
            rows = (
                contraction.extent(head).m
                * layout.grid.rows
                // layout.grid.shape[layout.grid.queries]
            )
            text = f"its wide result is computed {rows:,} rows at a time, and is not stored"
            program.record("rewritten", head, Reason("layer-tiled", text))
            if len(region.roots) > 1:  # Else it has no gradient.
                record_recomputed(program, head, work.flops(head) * work.runs(head.block))
            tile(program, region, layout)


def _leaves(region: Region, writes: set[Node]) -> bool:
    """Whether some other op needs one of its large values whole."""
    large = filter(region.is_large, region.derived)
    users = {user for value in large for user in value.users} - region.members - writes
    return any(region.derived.isdisjoint(user.outputs) for user in users)


def _by_rows(region: Region, largest: float) -> Layout | None:
    head, shape = region.scores.producer, region.scores.shape
    axes, total = contraction.dot_axes(head), contraction.extent(head).m
    tiles = min(max(_FEWEST_TILES, 8 * region.scores.size / largest), total / _FEWEST_ROWS)
    for axis in range(len(axes.batch[0]), len(axes.batch[0]) + len(axes.free[0])):
        most = int(shape[axis] / tiles)
        if tiles >= 2 and most and (cut := region.cut(axis)):
            size = next((n for n in range(most, most // 2, -1) if shape[axis] % n == 0), most)
            return Layout(Grid(shape, axis, len(shape) - 1, {axis: size}), {axis: cut})
    return None
