"""Order the operands of attention's products, so that no tile of weights has to be transposed."""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Node, Place, tensor
from bf16lower_passes.rewrites.tiling.region import Region


@exact(Rewrite.TILE_OPERANDS)
def order_operands(program: Program, region: Region) -> None:
    """XLA's CPU backend wants [m, k] × [k, n], and a transpose takes longer than the product."""
    for node in region.in_order(program):
        large = [side for side, value in enumerate(node.inputs) if region.is_large(value)]
        is_plain = node.name == "dot_general" and node.attribute("algorithm") is None
        if is_plain and len(large) == 1 and not region.is_large(node.output):
            (side,) = large
            last = len(node.inputs[side].shape) - 1
            if (last in contraction.dot_axes(node).contracted[side]) == (side == 1):
                _swap_operands(program, node)


def _swap_operands(program: Program, node: Node) -> None:
    axes, place, result = contraction.dot_axes(node), Place.before(node), node.output
    batch, left, right = len(axes.batch[0]), len(axes.free[0]), len(axes.free[1])
    order = [*range(batch), *range(batch + left, batch + left + right), *range(batch, batch + left)]
    type_ = tensor([result.shape[axis] for axis in order], result.dtype)
    swapped = program.clone(place, node, node.inputs[::-1], [type_])
    numbers = stablehlo.DotDimensionNumbers.get(*axes.batch[::-1], *axes.contracted[::-1])
    program.set_attribute(swapped, "dot_dimension_numbers", numbers)
    if (precisions := node.attribute("precision_config")) is not None:
        program.set_attribute(swapped, "precision_config", ir.ArrayAttr.get(list(precisions)[::-1]))
    program.remove_attribute(swapped, "sdy.sharding")
    program.inherit_id(swapped, node)
    back = [order.index(axis) for axis in range(len(order))]
    program.replace(result, program.transpose(place, swapped.output, back))
    program.erase(node)
