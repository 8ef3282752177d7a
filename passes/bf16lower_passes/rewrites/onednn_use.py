"""Whether a convolution may go to oneDNN. Autocast asks too, since XLA's gain nothing from bf16."""

from bf16lower_passes.analysis.automatic_sharding import AutomaticSharding, automatic_sharding
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.policy import ConvolutionMode
from bf16lower_passes.rewrites.onednn_trials import DTYPES, absence, can_be_saved

_MOST_SPANS = 3


def obstacle_to_onednn(program: Program, node: Node, mode: ConvolutionMode) -> Reason | None:
    """What can be told without a trial."""
    if mode == "xla":
        return _left(
            "convolution-xla", 'the policy has convolution="xla"', "use the default policy"
        )
    if mode == "auto" and not (program.caller and program.caller.runs_here):
        why = "this module may run on another machine, and oneDNN's call is not portable"
        return _left("not-portable", why, 'convolution="onednn" calls it anyway')
    values = [*node.inputs, node.output]
    if node.name != "convolution" or not all(value.is_static and value.size for value in values):
        return _left("no-onednn", "its sizes are not known, or it is empty")
    if not all(value.dtype in DTYPES for value in values):
        return _left("no-onednn", "oneDNN is called only for bf16 and f32")
    if len(node.output.shape) - 2 > _MOST_SPANS:
        return _left("no-onednn", f"oneDNN takes up to {_MOST_SPANS} spatial axes")
    if automatic_sharding(program, node.block) in (
        AutomaticSharding.HIDDEN,
        AutomaticSharding.GSPMD,
    ):
        return UNKNOWN_SHARDING
    return None


def lack_of_onednn(program: Program, dtype: str) -> Reason | None:
    """What takes a trial to tell, and holds for every convolution with operands of `dtype`."""
    if lack := absence(dtype):
        return lack
    if program.caller and program.caller.is_saved and not can_be_saved():
        why = "this jaxlib cannot write a call of oneDNN to the persistent compilation cache"
        return _left("onednn-not-saved", why, "upgrade JAX, or turn that cache off")
    return None


def _left(code: str, why: str, remedy: str = "") -> Reason:
    return Reason(code, f"XLA runs this convolution, since {why}", remedy)


UNKNOWN_SHARDING = _left(
    "convolution-sharded",
    "it is not known to be sharded by batch alone",
    "decorate the outermost function and shard by batch, or use shard_map",
)
