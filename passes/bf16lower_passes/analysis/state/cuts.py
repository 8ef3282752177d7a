"""State that stays f32, and is cut down to fewer bits by `reduce_precision`."""

from bf16lower_passes.formats import Format
from bf16lower_passes.ir.marks import Mark
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import MOVEMENT, Role
from bf16lower_passes.ir.walks import walk

_COPIES = MOVEMENT | {Role.SELECT, Role.CAST}


def format_of_cut(node: Node) -> Format | None:
    """None unless `node` takes bits from an f32 value. JAX emits ones that take none."""
    if node.name != "reduce_precision" or node.output.dtype != "f32" or node.has(Mark.SOLVER):
        return None
    bits = (node.attribute(name).value for name in ("exponent_bits", "mantissa_bits"))
    format = Format.cut_from_f32(*bits)
    return format if format.mantissa_bits < 23 else None


def last_cuts(result: Value) -> list[Node]:
    """Those whose values are only moved or cast on their way to `result`."""
    behind = walk([result], lambda v: v.producer.data if v.producer.role in _COPIES else ())
    return [value.producer for value in behind if format_of_cut(value.producer)]
