"""Spare XLA's CPU backend the transpose of a large operand, where a smaller one can take its place.

Its kernels want the left operand's last axis contracted. A weight's gradient contracts the rows of
both operands, so the left one is transposed first, whichever that is.
"""

from bf16lower_passes.analysis.automatic_sharding import AutomaticSharding, automatic_sharding
from bf16lower_passes.analysis.keep import Keep
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.marks import Mark
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.rewrites.fold_transpose import absorb_transpose

_FEWEST_ELEMENTS = 2**21  # A smaller one is transposed within the caches.


@exact(Rewrite.SWAPPED_OPERANDS)
def transpose_the_smaller(program: Program) -> None:
    keep = Keep(program, ())
    products = [
        node
        for node in program.with_role(Role.CONTRACTION)
        if _transposes_the_larger(node)
        and not (keep.covers(node) or keep.is_settled(node))
        # The order of the operands decides how the partitioner settles a conflict.
        and automatic_sharding(program, node.block) is AutomaticSharding.NONE
    ]
    for node in products:
        if (swapped := absorb_transpose(program, node)) is not node:
            text = "its operands are swapped, so that this CPU transposes the smaller one"
            program.record("rewritten", swapped, Reason("operands-swapped", text))


def _transposes_the_larger(node: Node) -> bool:
    if node.name != "dot_general" or any(value.dtype != "f32" for value in node.inputs):
        return False
    if node.has(Mark.LEGAL):  # Its operands are 16-bit ones, widened.
        return False
    left, right = node.inputs
    is_large = left.size >= max(_FEWEST_ELEMENTS, 2 * right.size)
    return is_large and len(left.shape) - 1 not in contraction.dot_axes(node).contracted[0]
