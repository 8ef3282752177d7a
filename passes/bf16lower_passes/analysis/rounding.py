"""Which ops round: to a narrow dtype, or within f32 by `reduce_precision`, which is a *cut*."""

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.formats import FORMATS, Format
from bf16lower_passes.ir.nodes import Mark, Node, Value
from bf16lower_passes.ir.op_table import MOVEMENT, Role
from bf16lower_passes.ir.walks import walk

_COPIES = MOVEMENT | {Role.SELECT, Role.CAST}
_EXACT = MOVEMENT | {Role.CONSTANT, Role.ARGUMENT, Role.SELECT, Role.BUFFER, Role.COLLECTIVE_MOVE}


def format_of_cut(node: Node) -> Format | None:
    """None unless `node` takes bits from an f32 value. JAX emits ones that take none."""
    if node.name != "reduce_precision" or node.output.dtype != "f32" or node.has(Mark.SOLVER):
        return None
    bits = (node.attribute(name).value for name in ("exponent_bits", "mantissa_bits"))
    format = Format.cut_from_f32(*bits)
    return format if format.mantissa_bits < 23 else None


def cuts_nothing(node: Node) -> bool:
    """Whether `node` is a `reduce_precision` to a format that holds every value of its own."""
    if node.name != "reduce_precision" or node.has(Mark.SOLVER):
        return False
    own = FORMATS.get(node.output.dtype) or Format.cut_from_f32(8, 23)
    exponent, mantissa = (node.attribute(name).value for name in ("exponent_bits", "mantissa_bits"))
    return exponent >= own.exponent_bits and mantissa >= own.mantissa_bits


def last_cuts(result: Value) -> list[Node]:
    """The roundings whose values are only moved or cast on their way to `result`."""
    behind = walk([result], lambda v: v.producer.data if v.producer.role in _COPIES else ())
    return [value.producer for value in behind if format_of_cut(value.producer)]


def rounds_anything(program: Program) -> bool:
    """Whether any value is rounded to a narrow format, and not just held in one."""
    return any(v.dtype in FORMATS and rounds(v.producer) for v in program.values.values())


def rounds(node: Node) -> bool:
    if node.role is Role.CAST:
        return node.inputs[0].dtype not in ("i1", node.output.dtype)
    return node.role not in _EXACT
