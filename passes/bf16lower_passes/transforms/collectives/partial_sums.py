"""Make each device compute its own part of a sum that automatic sharding would all-reduce."""

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node, Place, Value, tensor
from bf16lower_passes.ir.shardings import Dims, Mesh, Shape, on_each_device
from bf16lower_passes.transforms.collectives.partitioning import Plan
from bf16lower_passes.transforms.collectives.sums import Term


def partial_sum(
    program: Program, node: Node, operands: dict[int, Value], mesh: Mesh, plan: Plan
) -> Term:
    """The devices' parts of `node`'s result, stacked along a new first axis.

    `node` stays, to stand for their sum. A scatter's parts, and so the scatter, start from zero.
    """
    place, result = Place.before(node), node.output
    shape = mesh.local(result.shape, plan.result)
    inputs: list[tuple[Value, Dims]] = list(zip(operands.values(), plan.operands, strict=True))
    if plan.rows:
        inputs.append((_first_rows(program, place, node, mesh.count(plan.rows)), (plan.rows,)))

    def build(inside: Place, shards: list[Value]) -> list[Value]:
        local = dict(zip(operands, shards, strict=False))
        first_row = shards[-1] if plan.rows else None
        if node.name == "gather":
            part = _look_up(program, inside, node, local, shape, first_row)
        else:
            if node.name == "scatter":
                local[0] = program.zeros(inside, shape, result.dtype)
                if first_row is not None:  # A scatter drops the rows of other devices.
                    local[1] = _subtract(program, inside, local[1], first_row)
            elif node.name == "reduce":
                local[1] = program.zeros(inside, (), result.dtype)
            part = _copy(program, inside, node, local, shape)
        return [program.reshape(inside, part, (1, *shape))]

    dims = (plan.summed, *plan.result)
    stacked = ((mesh.count(plan.summed), *result.shape), result.dtype, dims)
    (parts,) = on_each_device(program, place, mesh, inputs, [stacked], build)
    return Term(node, parts, shape, dims)


def _copy(
    program: Program, place: Place, node: Node, inputs: dict[int, Value], shape: Shape
) -> Value:
    ordered = [inputs[index] for index in range(len(inputs))]
    copy = program.clone(place, node, ordered, [tensor(shape, node.output.dtype)])
    program.inherit_id(copy, node)
    program.remove_attribute(copy, "sdy.sharding")
    return copy.output


def _row_axis(node: Node) -> int:
    if node.name == "gather":
        numbers = stablehlo.GatherDimensionNumbers(node.attribute("dimension_numbers"))
        return int(numbers.start_index_map[0])
    numbers = stablehlo.ScatterDimensionNumbers(node.attribute("scatter_dimension_numbers"))
    return int(numbers.scattered_dims_to_operand_dims[0])


def _first_rows(program: Program, place: Place, node: Node, shards: int) -> Value:
    rows = node.inputs[0].shape[_row_axis(node)]
    return program.constant(
        place, np.arange(0, rows, rows // shards, dtype=_index_type(node.inputs[1]))
    )


def _look_up(
    program: Program,
    place: Place,
    gather: Node,
    local: dict[int, Value],
    shape: Shape,
    first_row: Value | None,
) -> Value:
    """The rows that this device holds, and zeros in place of the others."""
    assert first_row is not None, "a gather sums over nothing but its rows"
    table, indices = local[0], local[1]
    axis = _row_axis(gather)
    clamped = _clamp(program, place, indices, gather.inputs[0].shape[axis] - 1)
    shifted = _subtract(program, place, clamped, first_row)
    rows = _copy(program, place, gather, {0: table, 1: shifted}, shape)
    sizes = map(min, gather.attribute("slice_sizes"), table.shape)
    program.set_attribute(rows.producer, "slice_sizes", ir.DenseI64ArrayAttr.get(list(sizes)))
    equal = {"comparison_direction": stablehlo.ComparisonDirectionAttr.get("EQ")}
    pair = [shifted, _clamp(program, place, shifted, table.shape[axis] - 1)]
    is_here = program.create(place, "compare", pair, [tensor(indices.shape, "i1")], equal).output
    window = stablehlo.GatherDimensionNumbers(gather.attribute("dimension_numbers")).offset_dims
    outside = [axis for axis in range(len(shape)) if axis not in window]
    is_here = program.reshape(place, is_here, [shape[axis] for axis in outside])
    choices = [program.broadcast(place, is_here, shape, outside), rows]
    choices.append(program.zeros(place, shape, rows.dtype))
    return program.create(place, "select", choices, [rows.handle.type]).output


def _index_type(indices: Value) -> type[np.signedinteger]:
    return np.int32 if indices.dtype == "i32" else np.int64


def _clamp(program: Program, place: Place, indices: Value, last: int) -> Value:
    low, high = (program.constant(place, _index_type(indices)(n)) for n in (0, last))
    return program.create(place, "clamp", [low, indices, high], [indices.handle.type]).output


def _subtract(program: Program, place: Place, indices: Value, first_row: Value) -> Value:
    offset = program.broadcast(place, program.reshape(place, first_row, ()), indices.shape)
    return program.create(place, "subtract", [indices, offset], [indices.handle.type]).output
