"""--bf16-tile-logits: compute a large head, its loss and their gradients a few rows at a time.

The program's own ops run on each tile, so every label gives what it gave before. Forward and
backward share one loop, and nothing is computed twice.
"""

from bf16lower_passes.analysis.automatic_sharding import AutomaticSharding, automatic_sharding
from bf16lower_passes.analysis.keep import Keep
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.sharding_propagation import Propagation
from bf16lower_passes.decisions import Reason
from bf16lower_passes.declarations import TileLogits
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.marks import Mark
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import downstream, with_roles
from bf16lower_passes.rewrites.tiling.large_regions import large_region, with_ops_between
from bf16lower_passes.rewrites.tiling.rows import Tiling
from bf16lower_passes.rewrites.tiling.splitting import splits
from bf16lower_passes.targets import HARDWARE, Hardware
from bf16lower_passes.transforms.tile_logits.on_devices import run_on_each_device
from bf16lower_passes.transforms.tile_logits.one_hot import scatter_as_one_hot
from bf16lower_passes.transforms.tile_logits.row_lookups import batch_by_rows

FEWEST_LOGITS = 2**24
FEWEST_TILES = 4


def run(program: Program, options: TileLogits) -> None:
    keep, hardware = Keep(program, options.keep), HARDWARE[options.target]
    for head in program.with_role(Role.CONTRACTION):
        if head.outputs and _is_large_head(head, hardware):  # It has none once it is tiled.
            region = large_region(program, head.output)
            if any(map(_is_softmax, region)) and not any(map(keep.covers, region)):
                _tile(program, head, hardware)
    tiled = {node.block for node in program.with_role(Role.CONTRACTION) if node.has(Mark.TILED)}
    for node in program.with_role(Role.SCATTER_ADD) if tiled and hardware.fuses_one_hot else ():
        if node.block in tiled and node.block.owner is not None:
            scatter_as_one_hot(program, node)


def _is_large_head(node: Node, hardware: Hardware, devices: int = 1) -> bool:
    if node.name not in ("dot", "dot_general") or node.has(Mark.TILED):
        return False
    size = contraction.extent(node)
    is_large = node.output.is_static and node.output.size >= FEWEST_LOGITS * devices
    least = FEWEST_TILES * max(hardware.fewest_tile_rows, size.k)
    return is_large and size.batch == 1 and min(size.m // devices, size.n) >= least


def _is_softmax(node: Node) -> bool:
    if node.name != "exponential":
        return False
    terms = downstream(node.outputs, with_roles({Role.CAST, Role.SELECT, Role.LAYOUT}))
    return any(user.role is Role.SUM for value in terms for user in value.users)


def _tile(program: Program, head: Node, hardware: Hardware) -> None:
    region = large_region(program, head.output)
    if any(
        node.block is not head.block or node.role is Role.LINK or not node.outputs
        for node in region
    ):
        return  # The logits themselves are wanted.
    lookups = [
        node
        for node in program.ops_of(head.block)
        if node.name in ("gather", "scatter") and 2 * node.inputs[0].size >= head.output.size
    ]
    for node in lookups:
        if batch_by_rows(program, node):
            text = "it now picks a label in each row, as take_along_axis does"
            program.record("rewritten", node, Reason("labels-by-row", text))
            region = large_region(program, head.output)
    members, followers = with_ops_between(program, head.block, region)
    if automatic_sharding(program, head.block) is AutomaticSharding.NONE:
        _tile_rows(program, head, members, followers, hardware)
    else:
        _tile_on_each_device(program, head, members, followers, hardware)


def _tile_on_each_device(
    program: Program, head: Node, members: list[Node], followers: list[Node], hardware: Hardware
) -> None:
    is_stated = automatic_sharding(program, head.block) is AutomaticSharding.STATED
    if is_stated and program.analysis(Propagation).succeeded:
        sharding = program.analysis(Propagation).of(head.output)
        cut = [axis for axis, names in enumerate(sharding.dims) if names]
        is_by_rows = len(cut) == 1 and cut[0] < len(contraction.dot_axes(head).free[0])
        if sharding.mesh and sharding.is_plain and is_by_rows:
            names = sharding.dims[cut[0]]
            devices = sharding.mesh.count(names)
            if not _is_large_head(head, hardware, devices):
                return
            rows = Tiling.along(program, members, head.output, cut[0])
            if rows and rows.units % devices == 0:
                copies = run_on_each_device(program, rows, followers, sharding.mesh, names)
                _tile(program, copies[head], hardware)
                return
    text = "its logits are held whole, since the compiler shards them, other than by rows alone"
    remedy = "use linear_cross_entropy, or shard_map"
    program.record("kept", head, Reason("logits-sharded", text, remedy))


def _tile_rows(
    program: Program, head: Node, members: list[Node], followers: list[Node], hardware: Hardware
) -> None:
    axes = contraction.dot_axes(head)
    candidates = (Tiling.along(program, members, head.output, a) for a in range(len(axes.free[0])))
    total = contraction.extent(head).m
    rows = max(min(hardware.tile_rows, total // FEWEST_TILES), contraction.extent(head).k)
    options = [(t, t.step_for(rows / total)) for t in candidates if t and t.units >= FEWEST_TILES]
    if not options:
        obstacle = next((node.name for node in members if not splits(program, node)), None)
        why = f"a {obstacle} of them cannot be split" if obstacle else "an op needs all their rows"
        text = f"its logits are held whole, since {why}"
        program.record("kept", head, Reason("logits-whole", text, "use linear_cross_entropy"))
        return
    # Tiles that are small enough, then no odd one at the end, then the outermost axis.
    tiling, step = min(
        options, key=lambda o: (o[1] * total > 2 * rows * o[0].units, o[0].units % o[1] > 0)
    )
    text = f"its logits and their loss are computed {step * total // tiling.units:,} rows at a time"
    program.record("rewritten", head, Reason("logits-tiled", text))
    tiling.apply(program, step, followers)
