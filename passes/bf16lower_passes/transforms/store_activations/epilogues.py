"""The bias and the ReLU that cuDNN fuses into a convolution, if they have its result's type.

The fused kernel adds in f32, and rounds once. Apart, they would cost a pass over memory.
"""

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.formats import BF16
from bf16lower_passes.ir.nodes import Node, Place, Value
from bf16lower_passes.ir.op_table import ELEMENTWISE, Role
from bf16lower_passes.ir.walks import origin, other_input
from bf16lower_passes.rewrites.retype import marked_cast
from bf16lower_passes.sensitivity import Sensitivity


def epilogue_of(program: Program, convolution: Node, sensitivity: Sensitivity) -> list[Node]:
    """The addition of a bias, and the ReLU if there is one. Empty if either needs its bits."""
    result = convolution.output
    add = _only_user(result, "add")
    if add is None or sensitivity.keep.covers(add):
        return []
    bias, users = other_input(add, result), add.output.users
    is_bias = bias is not result and origin(bias).size in result.shape
    # A norm that follows would subtract the bias again, and be left with its rounding error.
    is_activated = all(user.role in ELEMENTWISE | {Role.COMPARE} for user in users)
    if not (is_bias and is_activated) or sensitivity.reason_to_keep(add.output, BF16):
        return []
    if sensitivity.reason_to_keep(bias, BF16, reader=add):
        return []
    relu = _only_user(add.output, "maximum")
    is_relu = relu and program.scalars.known.get(other_input(relu, add.output)) == 0
    return [add, relu] if relu and is_relu else [add]


def narrow_epilogue(program: Program, result: Value, epilogue: list[Node]) -> Value:
    """Run `epilogue` on the bf16 `result`, and return what it ends in."""
    for node in epilogue:
        index = 1 - node.inputs.index(result)
        operand = marked_cast(program, Place.before(node), node.inputs[index], "bf16")
        program.set_input(node, index, operand)
        result = node.output
        program.set_dtype(result, "bf16")
    return result


def _only_user(value: Value, name: str) -> Node | None:
    users = value.users
    is_only = len(users) == 1 and users[0].name == name and users[0].block is value.block
    return users[0] if is_only else None
