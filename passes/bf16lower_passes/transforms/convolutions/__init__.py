"""--bf16-convolutions: run convolutions on a CPU with the oneDNN that jaxlib has built in."""

from bf16lower_passes.analysis.keep import Keep
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.declarations import Convolutions, SlowConvolutions
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.marks import Mark
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.rewrites.offers import take_best_offer
from bf16lower_passes.rewrites.onednn_use import lack_of_onednn, obstacle_to_onednn
from bf16lower_passes.targets import HARDWARE
from bf16lower_passes.transforms.convolutions.channels_last import move_channels_last
from bf16lower_passes.transforms.convolutions.kernels import KERNELS, Convolution, gains
from bf16lower_passes.transforms.convolutions.on_devices import on_each_device_by_batch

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
        obstacle = obstacle_to_onednn(program, node, options.convolution)
        if not obstacle and isinstance(options, SlowConvolutions):
            geometry = region(node).geometry
            obstacle = None if geometry.groups > 1 or len(geometry.spans) == 3 else _NO_GAIN
        if not obstacle:
            obstacle = lack_of_onednn(program, "f32") if gains(region(node)) else _NO_GAIN
        if obstacle:
            program.record("kept", node, obstacle)
        else:
            chosen.append(node)
    move_channels_last(program, chosen)
    for node in on_each_device_by_batch(program, chosen):
        take_best_offer(program, node, region(node), KERNELS)
