"""Compute a large head, its softmax loss and their gradients a few rows at a time.

The program's own ops run on each tile, so every label gives what it gave before. Forward and
backward share one loop, and nothing is computed twice.
"""

from bf16lower_passes.analysis.program import Keep, Program
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.replica_groups import device_counts
from bf16lower_passes.ir.shardings import enclosing_mesh, free_axes
from bf16lower_passes.ir.walks import downstream, with_roles
from bf16lower_passes.rewrites.splitting import splits
from bf16lower_passes.rewrites.tiling import TILED_MARK, Tiling
from bf16lower_passes.targets import ACCELERATORS, Target

FEWEST_LOGITS = 2**24
FEWEST_TILES = 4
# Each tile reads the weights and adds to their gradient, so it needs rows enough to repay that.
CPU_TILE_ROWS = 256
ACCELERATOR_TILE_ROWS = 4096


def tile_logits(program: Program, target: Target, keep: Keep) -> None:
    least = ACCELERATOR_TILE_ROWS if target in ACCELERATORS else CPU_TILE_ROWS
    for head in program.with_role(Role.CONTRACTION):
        if head.outputs and _is_large_head(head, least):  # It has none once it is tiled.
            region = _region_of_logits(program, head.output)
            if any(map(_is_softmax, region)) and not any(map(keep.covers, region)):
                _tile(program, head, region, max(least, contraction.extent(head).k))


def _is_large_head(node: Node, least_rows: int) -> bool:
    if node.name not in ("dot", "dot_general") or node.attribute(TILED_MARK) is not None:
        return False
    size = contraction.extent(node)
    is_large = node.output.is_static and node.output.size >= FEWEST_LOGITS and size.batch == 1
    return is_large and min(size.m, size.n) >= FEWEST_TILES * max(least_rows, size.k)


def _region_of_logits(program: Program, logits: Value) -> set[Node]:
    """The ops that write or read `logits`, or anything about as large that is joined to them."""
    region, pending = {logits.producer}, [logits.producer]
    while pending:
        node = pending.pop()
        for value in (*node.inputs, *node.outputs):
            is_ours = value.producer.block is node.block and splits(program, value.producer)
            if 2 * value.size >= logits.size and is_ours:
                pending += {value.producer, *value.users} - region
                region.update((value.producer, *value.users))
    return region


def _is_softmax(node: Node) -> bool:
    if node.name != "exponential":
        return False
    terms = downstream(node.outputs, with_roles({Role.CAST, Role.SELECT, Role.LAYOUT}))
    return any(user.role is Role.SUM for value in terms for user in value.users)


def _tile(program: Program, head: Node, region: set[Node], rows: int) -> None:
    if any(
        node.block is not head.block or node.role is Role.LINK or not node.outputs
        for node in region
    ):
        return  # The logits themselves are wanted.
    if _is_sharded(program, head):
        reason = "its logits are held whole, since the compiler shards them"
        program.record("kept", head, reason, remedy="use linear_cross_entropy, or shard_map")
        return
    members, followers = _with_ops_between(program, head, region)
    axes = contraction.dot_axes(head)
    candidates = (Tiling.along(program, members, head.output, a) for a in range(len(axes.free[0])))
    total = contraction.extent(head).m
    options = [
        (t, _step(t.units, total, rows)) for t in candidates if t and t.units >= FEWEST_TILES
    ]
    if not options:
        obstacle = next((node.name for node in members if not splits(program, node)), None)
        why = f"a {obstacle} of them cannot be split" if obstacle else "an op needs all their rows"
        reason = f"its logits are held whole, since {why}"
        program.record("kept", head, reason, remedy="use linear_cross_entropy")
        return
    # Tiles that are small enough, then no odd one at the end, then the outermost axis.
    tiling, step = min(
        options, key=lambda o: (o[1] * total > 2 * rows * o[0].units, o[0].units % o[1] > 0)
    )
    reason = (
        f"its logits and their loss are computed {step * total // tiling.units:,} rows at a time"
    )
    program.record("rewritten", head, reason)
    tiling.apply(program, step, followers)


def _step(units: int, total_rows: int, rows: int) -> int:
    """How many units hold about `rows` rows, if possible with none left over."""
    least = -(-rows * units // total_rows)
    return next((step for step in range(least, 2 * least) if units % step == 0), least)


def _is_sharded(program: Program, node: Node) -> bool:
    caller = program.caller
    if device_counts(program.module)[1] == 1:
        return False
    if caller is not None and caller.manual_axes:
        return caller.hides_shardings
    mesh = enclosing_mesh(node.block, program.module)
    return mesh is None or mesh.count(free_axes(mesh, node.block)) > 1


def _with_ops_between(
    program: Program, head: Node, region: set[Node]
) -> tuple[list[Node], list[Node]]:
    """The region with every op on a path from it back into it, and the other ops before its end
    that depend on it."""
    ops = program.ops_of(head.block)
    ops = ops[: max(index for index, node in enumerate(ops) if node in region) + 1]
    reached, readers = set(region), {}
    for node in ops:
        if node in reached:
            readers[node] = set(program.ops_reading(node))
            reached |= readers[node]
    members = set(region)
    for node in reversed(readers):
        if not members.isdisjoint(readers[node]):
            members.add(node)
    return [node for node in readers if node in members], [n for n in readers if n not in members]
