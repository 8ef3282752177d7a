"""Rewrite `logits[arange(n), labels]`, and its gradient, as a lookup in each row.

That is what `take_along_axis` writes. Its rows are a batching axis, which can be cut into tiles.
"""

from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir.axes import axes_of
from bf16lower_passes.ir.nodes import Node, Place, Value
from bf16lower_passes.ir.op_table import Role


@exact(Rewrite.ROW_LOOKUPS)
def batch_by_rows(program: Program, node: Node) -> bool:
    """Rewrite a gather or a scatter of single elements, if some of its indices only count rows."""
    is_gather = node.name == "gather"
    table, indices = node.inputs[:2]
    rank, last, joined = len(table.shape), len(indices.shape) - 1, indices.producer
    name = "dimension_numbers" if is_gather else "scatter_dimension_numbers"
    if is_gather:
        numbers = stablehlo.GatherDimensionNumbers(node.attribute(name))
        dropped, indexed = numbers.collapsed_slice_dims, numbers.start_index_map
    else:
        numbers = stablehlo.ScatterDimensionNumbers(node.attribute(name))
        dropped, indexed = numbers.inserted_window_dims, numbers.scattered_dims_to_operand_dims
    if not (
        dropped == indexed == list(range(rank))
        and numbers.index_vector_dim == last
        and joined.name == "concatenate"
        and joined.attribute("dimension").value == last
        and [column.shape[last] for column in joined.inputs] == [1] * rank
    ):
        return False
    batching: dict[int, int] = {}  # From an axis of the table to one of the indices.
    for axis, column in enumerate(joined.inputs[:-1]):
        at = _counted_axis(program, column)
        is_free = at not in (last, *batching.values())
        if at is not None and is_free and column.shape[at] == table.shape[axis]:
            batching[axis] = at
    if not batching:
        return False
    rest = [axis for axis in range(rank) if axis not in batching]
    columns = program.concatenate(Place.before(node), [joined.inputs[axis] for axis in rest], last)
    program.set_input(node, 1, columns)
    kind = stablehlo.GatherDimensionNumbers if is_gather else stablehlo.ScatterDimensionNumbers
    batched = kind.get([], rest, list(batching), list(batching.values()), rest, last)
    program.set_attribute(node, name, batched)
    for promise in ("indices_are_sorted", "unique_indices"):
        program.remove_attribute(node, promise)
    program.erase_unused([indices])
    return True


def _counted_axis(program: Program, value: Value) -> int | None:
    """The axis along which `value` is 0, 1, 2 and so on, if that is all it is."""
    views = []
    while (node := value.producer).name != "iota":
        if node.name in ("broadcast_in_dim", "reshape"):
            views.append(node)
        elif not (_wraps_negatives(program, node) or _is_wide_cast(node)):
            return None
        value = node.inputs[-1]
    at: int = node.attribute("iota_dimension").value
    size = value.shape[at]
    for view in reversed(views):
        axes = axes_of(view)
        if axes is None or (label := axes.inputs[0][at]) is None:
            return None
        at = axes.result.index(label)
        if view.output.shape[at] != size:
            return None
    return at if value.dtype in ("i32", "i64") else None


def _is_wide_cast(node: Node) -> bool:
    return node.role is Role.CAST and node.output.dtype in ("i32", "i64")


def _wraps_negatives(program: Program, node: Node) -> bool:
    """Whether `node` is `where(i < 0, ..., i)`, which leaves a count as it is."""
    if node.name != "select" or (test := node.inputs[0].producer).name != "compare":
        return False
    direction = stablehlo.ComparisonDirectionAttr(test.attribute("comparison_direction")).value
    is_zero = program.scalars.known.get(test.inputs[1]) == 0
    return direction == "LT" and is_zero and test.inputs[0] is node.inputs[2]
