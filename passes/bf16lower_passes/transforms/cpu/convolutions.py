"""--bf16-convolutions: run convolutions on a CPU with the oneDNN that jaxlib has built in."""

from __future__ import annotations

from collections.abc import Sequence

from bf16lower_passes.analysis.automatic_sharding import (
    AutomaticSharding,
    Propagation,
    automatic_sharding,
)
from bf16lower_passes.analysis.keep import Keep
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.declarations import Convolutions, SlowConvolutions
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Mark, Node
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.shardings import Axes, Mesh
from bf16lower_passes.rewrites.kernel_calls import take_best_offer
from bf16lower_passes.rewrites.libraries import CONVOLUTIONS
from bf16lower_passes.rewrites.onednn import UNKNOWN_SHARDING
from bf16lower_passes.rewrites.tiling.rows import Tiling, run_on_each_device
from bf16lower_passes.rewrites.tiling.splitting import Split
from bf16lower_passes.targets import HARDWARE
from bf16lower_passes.transforms.cpu.channels_last import move_channels_last
from bf16lower_passes.transforms.cpu.convolution_kernels import (
    KERNELS,
    Convolution,
    gains,
    geometry_of,
)

_NO_GAIN = Reason("no-gain", "XLA runs this convolution, since oneDNN would be no faster")


@exact(Rewrite.CONVOLUTION_KERNELS)
def run(program: Program, options: Convolutions) -> None:
    keep, has_bf16 = Keep(program, ()), HARDWARE[options.target].has_bf16_dots

    def region(node: Node) -> Convolution:
        return Convolution(program, node, has_bf16, is_forced=options.convolution == "onednn")

    chosen = []
    for node in filter(contraction.is_convolution, program.with_role(Role.CONTRACTION)):
        if keep.is_settled(node) or node.has(Mark.LEGAL):
            continue
        obstacle = CONVOLUTIONS.obstacle(program, node, options.convolution)
        if not obstacle and isinstance(options, SlowConvolutions):
            geometry = region(node).geometry
            obstacle = None if geometry.groups > 1 or len(geometry.spans) == 3 else _NO_GAIN
        if not obstacle:
            obstacle = CONVOLUTIONS.lack(program, "f32") if gains(region(node)) else _NO_GAIN
        if obstacle:
            program.record("kept", node, obstacle)
        else:
            chosen.append(node)
    move_channels_last(program, chosen)
    for node in on_each_device_by_batch(program, chosen):
        take_best_offer(program, node, region(node), KERNELS)


# The partitioner cannot split a custom call, so each device gets a convolution of its own.


def on_each_device_by_batch(program: Program, nodes: Sequence[Node]) -> list[Node]:
    """The convolutions that now run on one device each, in place of `nodes`."""
    stated = [n for n in nodes if automatic_sharding(program, n.block) is AutomaticSharding.STATED]
    splits = {node: _split(program.analysis(Propagation), node) for node in stated}
    local = []
    for node in nodes:
        if (split := splits.get(node, ())) is None:
            program.record("kept", node, UNKNOWN_SHARDING)
        else:
            local.append(_on_each_device(program, node, *split) if split else node)
    return local


def _split(shardings: Propagation, node: Node) -> tuple[Mesh, Axes, bool] | tuple[()] | None:
    """The mesh axes that cut the layer's batch, and whether the convolution sums over that.

    Empty if nothing is cut. None if anything else is, apart from weights and their gradient.
    """
    if not shardings.succeeded:
        return None
    geometry = geometry_of(node)
    images, kernel, result = map(shardings.of, (*node.inputs, node.output))
    if not any(images.dims):
        return None if any(kernel.dims) or any(result.dims) else ()
    is_summed = bool(images.dims[geometry.images.inner])
    axes = images.dims[geometry.images.inner if is_summed else geometry.images.outer]
    cuts_groups = geometry.groups > 1 and geometry.groups_batch != is_summed
    further = (kernel if is_summed else result).dims
    is_alone = [*filter(None, images.dims)] == [axes] and set(further) <= {(), axes}
    is_even = images.divides(node.inputs[0].shape) and result.is_plain
    return (
        (images.mesh, axes, is_summed)
        if images.mesh and is_alone and is_even and not cuts_groups
        else None
    )


def _on_each_device(program: Program, node: Node, mesh: Mesh, axes: Axes, is_summed: bool) -> Node:
    geometry = geometry_of(node)
    split = Split((geometry.images.outer, None), geometry.result.outer)
    if is_summed:
        split = Split((geometry.images.inner, geometry.kernel.inner), None)
    return run_on_each_device(program, Tiling({node: split}, 1), (), mesh, axes)[node]
