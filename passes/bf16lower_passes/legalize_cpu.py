"""--bf16-legalize-cpu: put 16-bit ops into the forms that XLA's CPU backend runs well."""

import math

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes import compat, contraction
from bf16lower_passes.declarations import LegalizeCpu
from bf16lower_passes.flow import origin
from bf16lower_passes.nodes import Node, Place, Value, tensor, with_dtype
from bf16lower_passes.op_table import HALF, Role
from bf16lower_passes.program import Program

_LEGAL_MARK = "bf16lower.legal"
# With fewer rows than this, reading 16-bit weights beats widening them, on any CPU.
_FEW_ROWS = 32


def run(program: Program, options: LegalizeCpu) -> None:
    if not program.has_dtype(HALF):
        return
    is_fenced = options.barriers == "on" or (
        options.barriers == "auto" and compat.CPU_DOTS_NEED_BARRIERS
    )
    for node in program.with_role(Role.CONTRACTION):
        if node.attribute(_LEGAL_MARK) is None and node.attribute("algorithm") is None:
            _legalize_contraction(program, node, options.target == "cpu-bf16", is_fenced)
    for node in program.with_role(Role.COLLECTIVE_MOVE):
        if all(value.dtype == "bf16" for value in node.inputs):
            _move_as_integers(program, node)


def _legalize_contraction(program: Program, node: Node, has_bf16: bool, is_fenced: bool) -> None:
    operands = node.inputs[:2]
    if not all(value.dtype in HALF for value in operands):
        return
    is_dot = node.name in ("dot", "dot_general")
    is_bf16 = all(value.dtype == "bf16" for value in operands)
    is_static = all(value.is_static and value.size for value in operands)
    if node.output.dtype != "f32":
        # Before they needed no barriers, dots with a bf16 result missed the fast kernels.
        if is_dot and is_bf16 and is_static and has_bf16 and is_fenced and _is_large(node):
            _make_plain(program, node)
    elif not is_dot or not is_bf16 or not (has_bf16 or _reads_stored_weights(node)):
        _widen_operands(program, node)
    elif is_fenced:
        (_make_plain if is_static else _widen_operands)(program, node)


def _is_large(node: Node) -> bool:
    return node.output.dtype == "bf16" and contraction.extent(node).flops >= 2**18


def _reads_stored_weights(node: Node) -> bool:
    size = contraction.extent(node)
    larger = max(node.inputs, key=lambda value: value.size)
    return min(size.m, size.n) < _FEW_ROWS and origin(larger).producer.role is not Role.CAST


def _widen_operands(program: Program, node: Node) -> None:
    """The operands stay rounded, so the result is what 16-bit hardware would give."""
    program.record("rewritten", node, "its rounded operands are multiplied in f32 on this CPU")
    for index, operand in enumerate(node.inputs[:2]):
        program.set_input(node, index, program.convert(Place.before(node), operand, "f32"))


def _make_plain(program: Program, node: Node) -> None:
    """Rewrite a dot as [b, m, k] × [b, k, n] → f32, with barriers to keep it so."""
    program.record("rewritten", node, "it is now a plain matrix product, for the bf16 kernels")
    place = Place.before(node)
    axes = contraction.dot_axes(node)
    left, right = node.inputs
    size = contraction.extent(node)
    batch = [size.batch] if axes.batch[0] else []

    def arranged(value: Value, order: list[int], shape: list[int]) -> Value:
        moved = program.transpose(place, value, order)
        return program.barrier(place, program.reshape(place, moved, batch + shape))

    rows = arranged(left, axes.batch[0] + axes.free[0] + axes.contracted[0], [size.m, size.k])
    # The kernels read a right operand either way round, so it need not be transposed.
    ends_in_k = len(right.shape) - 1 in axes.contracted[1]
    if ends_in_k:
        order, shape = axes.free[1] + axes.contracted[1], [size.n, size.k]
    else:
        order, shape = axes.contracted[1] + axes.free[1], [size.k, size.n]
    columns = arranged(right, axes.batch[1] + order, shape)
    leading = list(range(len(batch)))
    numbers = stablehlo.DotDimensionNumbers.get(
        leading, leading, [len(batch) + 1], [len(batch) + ends_in_k]
    )
    attributes = {"dot_dimension_numbers": numbers, _LEGAL_MARK: ir.BoolAttr.get(True)}
    result_type = tensor([*batch, size.m, size.n], "f32")
    plain = program.create(place, "dot_general", [rows, columns], [result_type], attributes)
    assert math.prod(plain.output.shape) == node.output.size
    result = program.reshape(place, program.barrier(place, plain.output), node.output.shape)
    program.replace(node.output, program.convert(place, result, node.output.dtype))
    program.erase(node)


def _move_as_integers(program: Program, node: Node) -> None:
    """The CPU backend would promote a bf16 collective to f32."""
    program.record("rewritten", node, "its bf16 data now travels as 16-bit integers")
    place = Place.before(node)
    inputs = [program.bitcast(place, value, "ui16") for value in node.inputs]
    types = [with_dtype(value, "ui16") for value in node.outputs]
    moved = program.clone(place, node, inputs, types)
    for old, new in zip(node.outputs, moved.outputs, strict=True):
        program.replace(old, program.bitcast(place, new, "bf16"))
    program.erase(node)
