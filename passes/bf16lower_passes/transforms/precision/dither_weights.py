"""Cast the f32 weights that a step updates so that the forward pass shows a small update.

Weights from a checkpoint are often exact in bf16. Cast to nearest, none moves until it has gone
half a spacing, so the first losses would not fall. This runs last: the other passes know a weight
by its plain cast.
"""

from bf16lower_passes.analysis.arithmetic import Arithmetic
from bf16lower_passes.analysis.gradients import takes_gradient
from bf16lower_passes.analysis.keep import Keep
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.state.finding import State
from bf16lower_passes.decisions import Reason
from bf16lower_passes.declarations import DitherWeights
from bf16lower_passes.formats import FORMATS
from bf16lower_passes.ir.nodes import Place
from bf16lower_passes.ir.op_table import HALF, MOVEMENT, VIEWS, Role
from bf16lower_passes.ir.walks import downstream, upstream, with_roles
from bf16lower_passes.rewrites.kernel_calls import call_shared_kernel

_REASON = Reason("dithered", "these weights are cast at thresholds that let a small update show")


def run(program: Program, options: DitherWeights) -> None:
    casts = [
        node
        for node in program.with_role(Role.CAST)
        if node.inputs[0].dtype == "f32" and node.output.dtype in HALF and node.output.size > 1
    ]
    if not casts or not takes_gradient(program):
        return
    from bf16lower_kernels.rounding import dither

    pieces = program.analysis(State, "f32", None).pieces
    given = [piece.entry.body.arguments[piece.argument] for piece in pieces]
    weights = downstream(given, lambda node, _: node.role in MOVEMENT and node.name != "gather")
    returned = upstream((v for entry in program.entries for v in entry.results), with_roles(VIEWS))
    keep, arithmetic = Keep(program, options.keep), program.analysis(Arithmetic)
    casts = [
        node
        for node in casts
        if node.inputs[0] in weights and node.output not in returned and not keep.covers(node)
        if not arithmetic.is_subtracted_from_source(node)
    ]
    for node in casts:
        bits = FORMATS[node.output.dtype].mantissa_bits
        (cut,) = call_shared_kernel(program, Place.before(node), dither, node.inputs, mantissa=bits)
        program.set_input(node, 0, cut)
    if casts:
        program.record("rewritten", None, _REASON)
