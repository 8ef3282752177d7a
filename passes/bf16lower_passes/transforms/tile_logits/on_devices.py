"""Put a head that is sharded by rows under a `shard_map`, so that each device tiles its own.

A loop over the whole head would add up the devices' weight gradients once for every tile.
"""

from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node, Place, Value, tensor
from bf16lower_passes.ir.op_table import HALF, Role
from bf16lower_passes.ir.shardings import CONSTRAINTS, Axes, Dims, Mesh, on_each_device
from bf16lower_passes.rewrites.tiling.rows import Tiling
from bf16lower_passes.rewrites.tiling.steps import copy_step


def run_on_each_device(
    program: Program, rows: Tiling, followers: Sequence[Node], mesh: Mesh, axes: Axes
) -> dict[Node, Node]:
    """Give each device along `axes` its share of `rows`. Returns the copy of each op."""
    *_, last = rows.splits
    place, count, exits = Place.before(last), mesh.count(axes), rows.exits()
    copies: dict[Node, Node] = {}

    def dims(rank: int, cut: int | None) -> Dims:
        return tuple(axes if axis == cut else () for axis in range(rank))

    entries = list(
        dict.fromkeys(
            (value, axis)
            for node, split in rows.splits.items()
            for value, axis in zip(node.inputs, split.inputs, strict=True)
            if value.producer not in rows.splits
        )
    )
    results = []
    for value in exits:
        if (axis := rows.splits[value.producer].output) is not None:
            results.append((value.shape, value.dtype, dims(len(value.shape), axis)))
        else:  # Each device's part is a row of a table, which the compiler adds up.
            dtype = "f32" if value.dtype in HALF else value.dtype
            results.append(((count, *value.shape), dtype, dims(len(value.shape) + 1, 0)))

    def build(inside: Place, shards: list[Value]) -> list[Value]:
        parts = dict(zip(entries, shards, strict=True))
        for node, split in rows.splits.items():
            made = inputs = [parts[cut] for cut in zip(node.inputs, split.inputs, strict=True)]
            if node.name not in CONSTRAINTS:
                shape = mesh.local(node.output.shape, dims(len(node.output.shape), split.output))
                is_partial = node.role is Role.CONTRACTION and split.output is None
                dtype = "f32" if is_partial and node.output.dtype in HALF else node.output.dtype
                shard = copy_step(program, inside, node, inputs, node.output, tensor(shape, dtype))
                copy = copies[node] = shard.producer
                program.remove_attribute(copy, "sdy.sharding")
                made = copy.outputs
            parts.update(zip(((value, split.output) for value in node.outputs), made, strict=True))
        shards = [parts[value, rows.splits[value.producer].output] for value in exits]
        return [
            program.reshape(inside, program.convert(inside, shard, dtype), mesh.local(shape, cut))
            for shard, (shape, dtype, cut) in zip(shards, results, strict=True)
        ]

    inputs = [(value, dims(len(value.shape), axis)) for value, axis in entries]
    totals = on_each_device(program, place, mesh, inputs, results, build)
    for index, value in enumerate(exits):
        if rows.splits[value.producer].output is None:
            totals[index] = _join_rows(program, place, totals[index], value, rows.joining_op(value))
    rows.replace_exits(program, place, totals, followers)
    return copies


def _join_rows(program: Program, place: Place, table: Value, like: Value, joining: str) -> Value:
    if joining == "add":
        start = program.zeros(place, (), table.dtype)
    else:
        start = program.convert(place, like.producer.inputs[1], table.dtype)
    scalar = start.handle.type

    def body(region: ir.Region) -> None:
        with ir.InsertionPoint(block := region.blocks.append(scalar, scalar)):
            joined = ir.Operation.create(f"stablehlo.{joining}", [scalar], list(block.arguments))
            stablehlo.return_([joined.result])

    types, along = [tensor(like.shape, table.dtype)], {"dimensions": ir.DenseI64ArrayAttr.get([0])}
    with place.location:
        total = program.create(place, "reduce", [table, start], types, along, [body])
    program.inherit_id(total, like.producer)
    return total.output
