"""Rewrite a scatter-add into a large table so that only the rows it touches are widened."""

from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.graph import combiner
from bf16lower_passes.ir.nodes import Node, Place
from bf16lower_passes.rewrites.kernel_calls import call_kernel

# Below this ratio of table to updates, sorting the indices costs more than widening the table.
_SPARSENESS = 4


def expand_if_sparse(program: Program, scatter: Node) -> bool:
    """Gather the rows, add in f32, cast, and set them. Says whether it did."""
    from bf16lower_kernels.sparse_add import add_to_rows

    if len(scatter.inputs) != 3 or not all(value.is_static for value in scatter.inputs):
        return False
    table, indices, updates = scatter.inputs
    numbers = stablehlo.ScatterDimensionNumbers(scatter.attribute("scatter_dimension_numbers"))
    indexed = numbers.scattered_dims_to_operand_dims
    rest = [size for axis, size in enumerate(table.shape) if axis not in indexed]
    takes_whole_rows = (
        sorted(indexed) == numbers.inserted_window_dims
        and [updates.shape[axis] for axis in numbers.update_window_dims] == rest
        and numbers.index_vector_dim == len(indices.shape) - 1
        and not numbers.input_batching_dims
    )
    is_sparse = 0 < updates.size * _SPARSENESS <= table.size
    if not (takes_whole_rows and is_sparse and indexed and table.dtype == updates.dtype):
        return False
    (result,) = call_kernel(
        program,
        Place.before(scatter),
        add_to_rows,
        scatter.inputs,
        indexed=tuple(indexed),
        window=tuple(numbers.update_window_dims),
        negated=combiner(scatter) == "subtract",
    )
    program.replace(scatter.output, result)
    program.erase(scatter)
    return True
