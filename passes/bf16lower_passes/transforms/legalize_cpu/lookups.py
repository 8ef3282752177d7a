"""Look rows up in a bf16 table, such as an embedding, with no f32 copy of the table."""

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir.nodes import Node, Place, with_dtype
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import origin
from bf16lower_passes.transforms.legalize_cpu.dots.product import is_stored_bf16

_FEWEST_ELEMENTS = 2**14
_REASON = Reason("rows-widened", "only the rows that it looks up are widened from bf16")


@exact(Rewrite.NARROW_LOOKUPS)
def look_up_in_bf16(program: Program, is_fenced: bool) -> None:
    for node in program.with_role(Role.EXTRACT):
        if node.name in ("gather", "dynamic_slice") and node.inputs[0].size >= _FEWEST_ELEMENTS:
            narrow = _widen_afterwards(program, node)
            is_copied = narrow is not node or node.inputs[0].producer.is_invariant
            if is_fenced and is_copied and narrow.inputs[0].dtype == "bf16":
                _look_up_as_integers(program, narrow)


def _widen_afterwards(program: Program, node: Node) -> Node:
    """XLA would widen the whole table ahead of a loop. Returns the op that now looks up."""
    wide = origin(node.inputs[0], ())
    cast, place = wide.producer, Place.before(node)
    is_widened = cast.name == "convert" and is_stored_bf16(cast.inputs[0]) and wide.dtype == "f32"
    if not (is_widened and cast.block is node.block and node.output.size < wide.size):
        return node
    program.record("rewritten", node, _REASON)
    inputs, types = [cast.inputs[0], *node.inputs[1:]], [with_dtype(node.output, "bf16")]
    rows = program.clone(place, node, inputs, types)
    program.replace(node.output, program.convert(place, rows.output, "f32"))
    program.erase(node)
    program.erase_unused([wide])
    return rows


def _look_up_as_integers(program: Program, node: Node) -> None:
    """Before jaxlib 0.12.1, XLA would hold a whole table, or stack of layers, in f32."""
    place = Place.before(node)
    # Tied to the indices, the bitcast is not hoisted out of the loop, where it would be a copy.
    table, *indices = program.barriers(place, node.inputs)
    inputs = [program.bitcast(place, table, "ui16"), *indices]
    rows = program.clone(place, node, inputs, [with_dtype(node.output, "ui16")])
    program.replace(node.output, program.bitcast(place, rows.output, "bf16"))
    program.erase(node)
