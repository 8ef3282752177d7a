"""--bf16-tile-logits: compute a large head, its loss and their gradients a few rows at a time.

The program's own ops run on each tile, so every label gives what it gave before. Forward and
backward share one loop, and nothing is computed twice.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from bf16lower_passes.analysis.automatic_sharding import (
    AutomaticSharding,
    automatic_sharding,
    sharding_of,
)
from bf16lower_passes.analysis.keep import Keep
from bf16lower_passes.analysis.memory import MemoryBudget
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.declarations import TileLogits
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.contraction import Extent
from bf16lower_passes.ir.nodes import Mark, Node, Value
from bf16lower_passes.ir.op_table import VIEWS, Role
from bf16lower_passes.ir.shardings import Axes, Mesh
from bf16lower_passes.ir.walks import downstream, origin, with_roles
from bf16lower_passes.rewrites.join_shard_maps import join_with_backward
from bf16lower_passes.rewrites.native import Native, native_kernels
from bf16lower_passes.rewrites.tiling.rows import (
    ALIGNED,
    Tiling,
    large_region,
    run_on_each_device,
    with_ops_between,
)
from bf16lower_passes.rewrites.tiling.splitting import splits
from bf16lower_passes.targets import HARDWARE, Hardware
from bf16lower_passes.transforms.memory.logit_rows import (
    batch_by_rows,
    scatter_as_one_hot,
    slice_rows_last,
    spell_as_slices,
)

FEWEST_TILES = 4
FEWEST_LOGITS = 2**24  # With room to spare. Tiles compute nothing twice, so they pay early.
_FEWEST_ROWS = 64  # Of a tile, under the tightest budget.
_WANTED = Reason(
    "logits-wanted",
    "its logits are held whole, since they are returned, or leave a branch, a loop or a shard_map",
    "return only what is computed from them",
)


@dataclass(frozen=True)
class _Sizes:
    """What the hardware and the budget make of a tile."""

    hardware: Hardware
    largest: float  # In bytes.

    @property
    def fewest_rows(self) -> int:
        return self.hardware.fewest_tile_rows if self.largest == math.inf else _FEWEST_ROWS

    def rows(self, size: Extent) -> int:
        """With fewer rows than `k`, a tile is smaller than the gradient that it adds to."""
        usual = min(self.hardware.tile_rows, size.m // FEWEST_TILES)
        rows = max(usual, min(size.k, size.m // (2 * FEWEST_TILES)))
        return int(min(rows, max(self.largest / 4 / size.n, self.hardware.fewest_tile_rows // 4)))


def run(program: Program, options: TileLogits) -> None:
    keep, hardware = Keep(program, options.keep), HARDWARE[options.target]
    heads, sizes = _heads(program, options, keep)
    leaving = [head.block for head in heads if _leaves(head, large_region(head.output))]
    if [body for body in dict.fromkeys(leaving) if join_with_backward(program, body)]:
        heads, sizes = _heads(program, options, keep)
    for head in heads:
        if head.outputs:  # It has none once it is tiled.
            _tile(program, head, sizes)
    tiled = {node.block for node in program.with_role(Role.CONTRACTION) if node.has(Mark.TILED)}
    fuses = tiled and (hardware.fuses_one_hot or isinstance(native_kernels(program), Native))
    for node in program.with_role(Role.SCATTER_ADD) if fuses else ():
        if node.block in tiled and node.block.owner is not None:
            scatter_as_one_hot(program, node)


def _heads(program: Program, options: TileLogits, keep: Keep) -> tuple[list[Node], _Sizes]:
    budget = MemoryBudget(program, options.target, options.memory_budget)
    sizes, heads = _Sizes(HARDWARE[options.target], budget.largest_array), []
    for node in program.with_role(Role.CONTRACTION):
        if _is_head(node, sizes) and budget.may_be_crowded_by(node.output, FEWEST_LOGITS):
            while spell_as_slices(program, region := large_region(node.output)):
                pass  # Each joins further ops to the region.
            if any(map(_is_softmax, region)) and not any(map(keep.covers, region)):
                is_due = budget.is_crowded_by(node.output, FEWEST_LOGITS)
                heads += [node] * (is_due or _is_sharded_otherwise(program, node))
    return heads, sizes


def _is_head(node: Node, sizes: _Sizes, devices: int = 1) -> bool:
    if node.name not in ("dot", "dot_general") or node.has(Mark.TILED):
        return False
    size = contraction.extent(node)
    is_long = min(size.m // devices, size.n) >= FEWEST_TILES * sizes.fewest_rows
    is_wide = size.n >= FEWEST_TILES * size.k and size.m // devices >= size.k
    return node.output.is_static and size.batch == 1 and is_long and is_wide


def _leaves(head: Node, region: set[Node]) -> bool:
    return any(n.block is not head.block or n.role is Role.LINK or not n.outputs for n in region)


def _is_softmax(node: Node) -> bool:
    if node.name != "exponential":
        return False
    terms = downstream(node.outputs, with_roles({Role.CAST, Role.SELECT, Role.LAYOUT}))
    return any(user.role is Role.SUM for value in terms for user in value.users)


@exact(Rewrite.LOGIT_TILES)
def _tile(program: Program, head: Node, sizes: _Sizes) -> None:
    region = large_region(head.output)
    if _leaves(head, region):
        program.record("kept", head, _WANTED)
        return
    lookups = [
        node
        for node in program.ops_of(head.block)
        if node.name in ("gather", "scatter") and 2 * node.inputs[0].size >= head.output.size
    ]
    for node in lookups:
        if batch_by_rows(program, node):
            text = "it now picks a label in each row, as take_along_axis does"
            program.record("rewritten", node, Reason("labels-by-row", text))
            region = large_region(head.output)
    members, followers = with_ops_between(program, head.block, region)
    if automatic_sharding(program, head.block) is AutomaticSharding.NONE:
        _tile_rows(program, head, members, followers, sizes)
    else:
        _tile_on_each_device(program, head, members, followers, sizes)


def _sharded_rows(program: Program, head: Node) -> tuple[Mesh, int, Axes] | None:
    """The one axis of the logits that is sharded, if it counts rows, and along what."""
    if (sharding := sharding_of(program, head.output)) is None:
        return None
    cut = [axis for axis, names in enumerate(sharding.dims) if names]
    is_by_rows = len(cut) == 1 and cut[0] < len(contraction.dot_axes(head).free[0])
    if sharding.mesh and sharding.is_plain and is_by_rows:
        return sharding.mesh, cut[0], sharding.dims[cut[0]]
    return None


def _is_sharded_otherwise(program: Program, head: Node) -> bool:
    is_sharded = automatic_sharding(program, head.block) is not AutomaticSharding.NONE
    return is_sharded and _sharded_rows(program, head) is None


@exact(Rewrite.SHARDED_LOGITS)
def _tile_on_each_device(
    program: Program, head: Node, members: list[Node], followers: list[Node], sizes: _Sizes
) -> None:
    if cut := _sharded_rows(program, head):
        mesh, axis, names = cut
        if not _is_head(head, sizes, mesh.count(names)):
            return
        rows = Tiling.along(members, head.output, axis)
        if rows and rows.units % mesh.count(names) == 0:
            # One loop over the whole head would add up the devices' gradients for every tile.
            copies = run_on_each_device(program, rows, followers, mesh, names)
            _tile(program, copies[head], sizes)
            return
    text = "its logits are held whole, since the compiler shards them, other than by rows alone"
    remedy = "use linear_cross_entropy, or shard_map"
    program.record("kept", head, Reason("logits-sharded", text, remedy))


def _tile_rows(
    program: Program, head: Node, members: list[Node], followers: list[Node], sizes: _Sizes
) -> None:
    axes, count = range(len(contraction.dot_axes(head).free[0])), contraction.extent(head).m
    rows = sizes.rows(contraction.extent(head))

    def is_too_large(tiling: Tiling, step: int) -> bool:
        return tiling.units < FEWEST_TILES or step * count > 2 * rows * tiling.units

    def tilings() -> list[tuple[Tiling, int]]:
        candidates = (Tiling.along(members, head.output, axis) for axis in axes)
        return [(t, t.step_for(rows / count)) for t in candidates if t and t.units > 1]

    options = tilings()
    for axis in axes if all(is_too_large(*option) for option in options) else ():
        logits = head.output
        if (extended := slice_rows_last(program, members, logits, axis) or logits) is not logits:
            head = extended.producer
            members, followers = with_ops_between(program, head.block, large_region(extended))
            options = tilings()
            break
    if not options:
        obstacle = next((node.name for node in members if not splits(node)), None)
        why = f"a {obstacle} of them cannot be split" if obstacle else "an op needs all their rows"
        text = f"its logits are held whole, since {why}"
        program.record("kept", head, Reason("logits-whole", text, "use linear_cross_entropy"))
        return
    # Tiles that are small enough, then no odd one at the end, then the outermost axis.
    tiling, step = min(options, key=lambda o: (is_too_large(*o), o[0].units % o[1] > 0))
    text = f"its logits and their loss are computed {step * count // tiling.units:,} rows at a time"
    program.record("rewritten", head, Reason("logits-tiled", text))
    logits_in_a_tile, name = head.output.size * step // tiling.units, program.ids.get(head)
    earlier, said = set(program.with_role(Role.CONTRACTION)), len(program.decisions)
    totals = tiling.apply(program, step, followers)
    # A sequence may be cut where a batch of them cannot, as when its rows are flattened.
    for copy in program.with_role(Role.CONTRACTION) if is_too_large(tiling, step) else ():
        if copy not in earlier and copy.outputs and program.ids.get(copy) == name:
            _tile(program, copy, sizes)
    # The report says only how small the tiles have become.
    tiled = [each for each in program.decisions[said - 1 :] if each.code == "logits-tiled"]
    program.decisions[said - 1 :] = tiled[-1:]
    for total in totals:
        add_in_slices(program, total, logits_in_a_tile)


# Add a tile's part of the weights' gradient a slice at a time, where it outweighs the tile.

_SLICE_ELEMENTS = 2**20


@exact(Rewrite.SLICED_SUMS)
def add_in_slices(program: Program, total: Value, logits: int) -> None:
    """`total` comes out of the loops over tiles, each of which has that many `logits`."""
    link = origin(total, (Role.CAST,)).producer
    while link.is_carry and total.size > max(logits, 4 * _SLICE_ELEMENTS):
        if (add := link.inputs[1].producer).name == "add":
            _slice(program, add)
        link = link.inputs[0].producer  # The last few rows have a loop of their own.


def _slice(program: Program, add: Node) -> None:
    held, part = add.inputs
    ops = [part.producer]
    while ops[0].role in VIEWS and len(ops[0].output.users) == 1:
        ops.insert(0, ops[0].inputs[0].producer)
    if ops[0].role is not Role.CONTRACTION or len(ops[0].output.users) > 1:
        return
    axis = max(range(len(part.shape)), key=part.shape.__getitem__)
    if tiling := Tiling.along(ops, part, axis):
        step = tiling.step_for(_SLICE_ELEMENTS / part.size, ALIGNED)
        (joined,) = tiling.apply(program, step, onto=[held])
        program.replace_op(add, joined)
