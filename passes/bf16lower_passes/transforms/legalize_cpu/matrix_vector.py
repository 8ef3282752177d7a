"""Multiply stored bf16 weights by one vector, widening each weight as it is read."""

from bf16lower_passes.analysis.automatic_sharding import AutomaticSharding, automatic_sharding
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import WIDENED_AS_READ, Reason
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.marks import Mark
from bf16lower_passes.ir.nodes import Node, Place, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import origin
from bf16lower_passes.rewrites.kernel_calls import call_kernel
from bf16lower_passes.transforms.legalize_cpu.cpu_dots import has_vector, replace_product, widened

_BANDS = 8  # Of a matrix's rows. With more, XLA stops fusing them.


def widen_while_reading(program: Program, node: Node, has_bf16: bool) -> bool:
    """Returns whether it has replaced `node`."""
    if not _is_matrix_times_vector(program, node):
        return False
    side = int(contraction.extent(node).m == 1)
    (contracted,) = contraction.dot_axes(node).contracted[side]
    matrix, contracted = _as_stored(node.inputs[side], contracted)
    vector, place = node.inputs[1 - side], Place.before(node)
    is_stored = matrix.dtype == "bf16" and origin(matrix).producer.role is not Role.CAST
    has_kernel = has_bf16 and vector.dtype == node.inputs[side].dtype == "bf16"
    if has_kernel or not is_stored or (contracted == 0 and vector.size % _BANDS):
        return False

    from bf16lower_kernels.matrix_vector import times_columns, times_rows

    text = "its bf16 weights are widened as they are read"
    program.record("rewritten", node, Reason(WIDENED_AS_READ, text))
    vector = widened(program, place, vector) if vector.dtype == "bf16" else vector
    # Tied to the vector, the widening is not hoisted out of a loop, where it would be a copy.
    operands = program.barriers(place, [matrix, program.reshape(place, vector, (vector.size,))])
    if contracted == 0:
        (product,) = call_kernel(program, place, times_columns, operands, bands=_BANDS)
        program.mark(product.producer, Mark.LEGAL)
    else:
        (product,) = call_kernel(program, place, times_rows, operands)
    unread = list(node.inputs)
    replace_product(program, node, product)
    program.erase_unused(unread)
    return True


def _is_matrix_times_vector(program: Program, node: Node) -> bool:
    values = [*node.inputs, *node.outputs]
    return (
        node.name in ("dot", "dot_general")
        and all(value.is_static and value.dtype in ("bf16", "f32") for value in values)
        and has_vector(size := contraction.extent(node))
        and len(node.inputs[size.m == 1].shape) == 2
        and not any(contraction.dot_axes(node).batch)
        and len(contraction.dot_axes(node).contracted[0]) == 1
        # Bands would cut across the shards.
        and automatic_sharding(program, node.block) is AutomaticSharding.NONE
    )


def _as_stored(matrix: Value, axis: int) -> tuple[Value, int]:
    """What `matrix` is before it is transposed or widened, and where `axis` is there."""
    node = matrix.producer
    if node.name == "transpose":
        return _as_stored(node.inputs[0], list(node.attribute("permutation"))[axis])
    if node.name == "convert" and node.inputs[0].dtype in ("bf16", matrix.dtype):
        return _as_stored(node.inputs[0], axis)
    return matrix, axis
