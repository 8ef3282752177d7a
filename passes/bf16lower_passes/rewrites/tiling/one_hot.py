"""Write the gradient of a label's lookup as a comparison, which XLA fuses with its neighbours.

As a scatter it is a kernel of its own, so the f32 gradient of all logits is stored and read again.
"""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir.constants import splat_value
from bf16lower_passes.ir.graph import combiner
from bf16lower_passes.ir.nodes import Node, Place, Value, tensor
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import origin


@exact(Rewrite.ONE_HOT)
def scatter_as_one_hot(program: Program, node: Node) -> None:
    """Rewrite a scatter that adds one number to each row of zeros. Any other stays as it is."""
    table, indices, updates = node.inputs[:3]
    numbers = stablehlo.ScatterDimensionNumbers(node.attribute("scatter_dimension_numbers"))
    blank, indexed = origin(table).producer, numbers.scattered_dims_to_operand_dims
    batching = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.input_batching_dims, strict=True)
    )
    long = [axis for axis, size in enumerate(indices.shape) if size > 1]
    if not (
        combiner(node) == "add"
        and blank.role is Role.CONSTANT
        and splat_value(blank) == 0
        and len(indexed) == 1
        and indices.dtype in ("i32", "i64")
        and batching.keys() >= set(long)
        and updates.size == indices.size == table.size // table.shape[indexed[0]]
    ):
        return
    place = Place.before(node)

    def along_rows(value: Value) -> Value:
        flat = program.reshape(place, value, [indices.shape[axis] for axis in long])
        return program.broadcast(place, flat, table.shape, [batching[axis] for axis in long])

    along = {"iota_dimension": ir.IntegerAttr.get(ir.IntegerType.get_signless(64), 0)}
    row = [tensor([table.shape[indexed[0]]], indices.dtype)]
    counted = program.create(place, "iota", [], row, along).output
    classes = program.broadcast(place, counted, table.shape, indexed)
    is_label = program.equal(place, classes, along_rows(indices))
    program.replace(
        node.output, program.apply(place, "select", is_label, along_rows(updates), table)
    )
    program.erase(node)
