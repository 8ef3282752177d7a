"""Turn (a · b)ᵀ into bᵀ · aᵀ. JAX writes each weight's gradient the first way."""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Node, Place


def absorb_transpose(program: Program, dot: Node) -> Node:
    """The dot that stands for `dot`, and for its transpose if swapping its operands does that."""
    users = dot.output.users
    if dot.name != "dot_general" or len(users) != 1 or users[0].name != "transpose":
        return dot
    (transpose,), axes = users, contraction.dot_axes(dot)
    batch, middle = len(axes.batch[0]), len(axes.batch[0]) + len(axes.free[0])
    swapped = [*range(batch), *range(middle, len(dot.output.shape)), *range(batch, middle)]
    is_plain = dot.attribute("sdy.sharding") is None and not contraction.asks_for_precision(dot)
    if list(transpose.attribute("permutation")) != swapped or not is_plain:
        return dot
    turned = swapped_copy(program, dot, transpose.output.handle.type)
    program.replace_op(transpose, turned.output)
    program.erase(dot)
    return turned


def swapped_copy(program: Program, dot: Node, type_: ir.Type) -> Node:
    """A copy of `dot` with its operands in the other order, and so its free axes too."""
    axes = contraction.dot_axes(dot)
    copy = program.clone(Place.before(dot), dot, dot.inputs[::-1], [type_])
    numbers = stablehlo.DotDimensionNumbers.get(*axes.batch[::-1], *axes.contracted[::-1])
    program.set_attribute(copy, "dot_dimension_numbers", numbers)
    if (precisions := dot.attribute("precision_config")) is not None:
        program.set_attribute(copy, "precision_config", ir.ArrayAttr.get(list(precisions)[::-1]))
    program.remove_attribute(copy, "sdy.sharding")
    program.inherit_id(copy, dot)
    return copy
