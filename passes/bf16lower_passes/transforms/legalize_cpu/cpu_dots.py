"""The forms of 16-bit matmuls and convolutions that XLA's CPU backend runs fast, and safely."""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import MULTIPLIED_IN_F32, PLAIN_PRODUCT, Reason
from bf16lower_passes.formats import FORMATS
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.marks import Mark
from bf16lower_passes.ir.nodes import Node, Place, Value, is_edge, tensor
from bf16lower_passes.ir.op_table import HALF, Role
from bf16lower_passes.ir.walks import origin
from bf16lower_passes.rewrites.fold_transpose import absorb_transpose
from bf16lower_passes.rewrites.retype import round_afterwards

# With up to this many rows, reading 16-bit weights beats widening them, on any CPU.
_FEW_ROWS = 64
_FEWEST_FLOPS = 2**18  # Below this, a dot's form makes no difference.


def legalize_contraction(program: Program, node: Node, has_bf16: bool, is_fenced: bool) -> None:
    operands = node.inputs[:2]
    if not all(value.dtype in HALF for value in operands):
        return
    size = contraction.extent(node)
    is_dot = node.name in ("dot", "dot_general") and all(v.dtype == "bf16" for v in operands)
    is_native = is_dot and (has_bf16 or _reads_stored_weights(node))
    is_static = all(value.is_static and value.size for value in operands)
    is_large = is_static and size.flops >= _FEWEST_FLOPS and node.output.dtype in ("bf16", "f32")
    # Batched dots and vectors can miss the fast kernels. So could any, before jaxlib 0.12.1.
    if is_native and is_large and (is_fenced or size.batch > 1 or has_vector(size)):
        _make_plain(program, absorb_transpose(program, node), is_fenced)
    elif node.output.dtype == "f32":
        if not is_native or (is_fenced and not is_static):
            _widen_operands(program, node)
        elif is_fenced:
            _make_plain(program, node, is_fenced)
    elif is_dot and is_large and not (is_native or is_fenced):  # Older versions widen it anyway.
        _multiply_in_f32(program, node)


def _multiply_in_f32(program: Program, node: Node) -> None:
    """XLA would emulate its bf16 kernel, which takes up to twice as long."""
    # Behind one barrier, neither f32 copy is made early, or kept for another matmul.
    for index, operand in enumerate(program.barriers(Place.before(node), node.inputs)):
        program.set_input(node, index, operand)
    _widen_operands(program, node)
    program.mark(round_afterwards(program, node).producer, Mark.LEGAL)


def has_vector(size: contraction.Extent) -> bool:
    return min(size.m, size.n) == 1 < max(size.m, size.n) and size.flops >= _FEWEST_FLOPS


def _reads_stored_weights(node: Node) -> bool:
    size = contraction.extent(node)
    larger = max(node.inputs, key=lambda value: value.size)
    return min(size.m, size.n) <= _FEW_ROWS and origin(larger).producer.role is not Role.CAST


def _widen_operands(program: Program, node: Node) -> None:
    """The operands stay rounded, so the result is what 16-bit hardware would give."""
    text = "its rounded operands are multiplied in f32 on this CPU"
    program.record("rewritten", node, Reason(MULTIPLIED_IN_F32, text))
    for index, operand in enumerate(node.inputs[:2]):
        program.set_input(node, index, widened(program, Place.before(node), operand))
    program.mark(node, Mark.LEGAL)


def widened(program: Program, place: Place, operand: Value) -> Value:
    """Where XLA fuses a cast into the matmul, it drops f32 → bf16 → f32. Whether it does depends on
    what else reads the value, so the rounding is stated again in a form that it keeps."""
    wide, source = program.convert(place, operand, "f32"), origin(operand).producer
    if source.role is not Role.CAST or source.inputs[0].dtype != "f32" or is_edge(source):
        return wide
    # With all of f32's exponent bits, float16's subnormals are not flushed.
    bits = {"exponent_bits": 8, "mantissa_bits": FORMATS[operand.dtype].mantissa_bits}
    integer = ir.IntegerType.get_signless(32)
    attributes = {name: ir.IntegerAttr.get(integer, count) for name, count in bits.items()}
    return program.create(place, "reduce_precision", [wide], [wide.handle.type], attributes).output


def _untransposed(value: Value) -> tuple[Value, list[int]]:
    """What `value` is a transpose of, and where each of its axes is there. XLA would transpose a
    tied embedding in f32."""
    if value.producer.name == "transpose":
        return value.producer.inputs[0], list(value.producer.attribute("permutation"))
    return value, list(range(len(value.shape)))


def _make_plain(program: Program, node: Node, is_fenced: bool) -> None:
    """Rewrite a dot as [b, m, k] × [b, k, n] → f32, with barriers to keep it so.

    Each of those may be several axes: merging them here would upset their sharding.
    """
    text = "it is now a plain matrix product, for the bf16 kernels"
    program.record("rewritten", node, Reason(PLAIN_PRODUCT, text))
    place, axes, size = Place.before(node), contraction.dot_axes(node), contraction.extent(node)
    # The product of a matrix and a vector has the same elements either way round.
    left, right = (1, 0) if size.n == 1 else (0, 1)
    batch, depth = len(axes.batch[0]), len(axes.contracted[0])

    def fenced(value: Value) -> Value:
        return program.barrier(place, value) if is_fenced else value

    order = axes.batch[left] + axes.free[left] + axes.contracted[left]
    rows = program.transpose(place, node.inputs[left], order)
    outer, inner = rows.shape[: len(order) - depth], rows.shape[len(order) - depth :]
    if has_vector(size):  # The kernels want two rows.
        row = program.reshape(place, rows, (*outer[:batch], 1, *inner))
        rows, outer = program.concatenate(place, [row, row], batch), (*outer[:batch], 2)
    # They read a right operand either way round, so it need not be transposed.
    weights, places = _untransposed(node.inputs[right])
    leading, free, contracted = (
        [places[axis] for axis in group[right]]
        for group in (axes.batch, axes.free, axes.contracted)
    )
    ends_in_k = len(places) - 1 in contracted
    order = leading + (free + contracted if ends_in_k else contracted + free)
    columns = program.transpose(place, weights, order)
    numbers = stablehlo.DotDimensionNumbers.get(
        list(range(batch)),
        list(range(batch)),
        list(range(len(outer), len(rows.shape))),
        [order.index(axis) for axis in contracted],
    )
    attributes = {"dot_dimension_numbers": numbers, Mark.LEGAL.value: ir.BoolAttr.get(True)}
    types = [tensor([*outer, *(weights.shape[axis] for axis in free)], "f32")]
    plain = program.create(place, "dot_general", [fenced(rows), fenced(columns)], types, attributes)
    result = fenced(plain.output)
    if has_vector(size):
        result = program.slice(place, result, batch, 0, 1)
    replace_product(program, node, result)


def replace_product(program: Program, node: Node, wide: Value) -> None:
    """Put `wide`, which holds its elements in f32, in the place of `node`."""
    place = Place.before(node)
    result = program.reshape(place, wide, node.output.shape)
    if node.output.dtype != "f32":
        result = program.convert(place, result, node.output.dtype)
        program.mark(result.producer, Mark.LEGAL)
    program.replace(node.output, result)
    program.erase(node)
