"""Spell out what an automatically sharded op sends, so that it can go on the 16-bit wire."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.axes import lookup_of
from bf16lower_passes.ir.nodes import Block, Node, Place, Value, tensor
from bf16lower_passes.ir.replica_groups import Groups
from bf16lower_passes.ir.shardings import CONSTRAINTS, Dims, Mesh, Shape, constrain, on_each_device
from bf16lower_passes.transforms.collectives import wire
from bf16lower_passes.transforms.collectives.partitioning import ShardingPlan
from bf16lower_passes.transforms.collectives.sums import Sum, Summand


@dataclass
class ShardedOp:
    """An op that automatic sharding splits, with its plan."""

    node: Node
    mesh: Mesh
    plan: ShardingPlan
    sources: dict[int, Dims]  # How the operands that the plan covers are sharded now.
    wanted: Dims  # How the result is to be.
    bypassed: tuple[Node, ...]  # Constraints that would gather it on the way there.
    # What is to travel as 16 bits:
    narrow_operands: set[int] = field(default_factory=set)
    narrow_sum: bool = False
    narrow_result: bool = False
    varying: frozenset[str] = frozenset()  # The manual axes along which the result differs.

    def routes(self) -> Iterator[tuple[int, Dims, Dims]]:
        """Each operand's number, the sharding that it has, and the one that it needs."""
        for (index, source), target in zip(self.sources.items(), self.plan.operands, strict=True):
            yield index, source, target


def spell_out(program: Program, ops: Sequence[ShardedOp], as_integers: bool) -> list[Sum]:
    """Compress the moves, and return the sums, which are now ready for an exchange."""
    known = program.scalars.known
    moved: dict[tuple[Value, Dims, Block], Value] = {}
    sums = []
    for op in ops:
        _bring_operands(program, op, moved, as_integers)
        if op.narrow_sum and op.node.name == "scatter" and known.get(op.node.inputs[0]) != 0:
            _add_table_afterwards(program, op.node)
        _deliver_result(program, op, as_integers)
        if op.narrow_sum:
            sums.append(_sum_of_parts(program, op))
    for constraint in (node for op in ops for node in op.bypassed):
        program.replace_op(constraint, constraint.inputs[0])
    return sums


def _bring_operands(
    program: Program,
    op: ShardedOp,
    moved: dict[tuple[Value, Dims, Block], Value],
    as_integers: bool,
) -> None:
    node, place = op.node, Place.before(op.node)
    for index, source, target in op.routes():
        value = node.inputs[index]
        if index in op.narrow_operands:
            key = (value, target, node.block)
            if key not in moved:
                moved[key] = _move(program, place, value, op.mesh, (source, target), as_integers)
            program.set_input(node, index, moved[key])
        elif source != target and not op.narrow_sum:  # Or XLA would follow a plan of its own.
            for dims in (source, target):
                value = constrain(program, place, value, op.mesh, dims)
            program.set_input(node, index, value)


def _deliver_result(program: Program, op: ShardedOp, as_integers: bool) -> None:
    """Bring the result to the sharding that the rest of the program was planned for."""
    if op.node.name in CONSTRAINTS:
        return
    result = delivered = op.node.output
    place, readers = Place.after(result), list(result.users)
    if op.narrow_result:
        delivered = _move(program, place, result, op.mesh, (op.plan.total, op.wanted), as_integers)
    else:
        stops = dict.fromkeys([op.plan.total, op.wanted])
        for dims in list(stops)[op.narrow_sum :]:  # An exchange states its own result's.
            delivered = constrain(program, place, delivered, op.mesh, dims)
    if delivered is not result:
        program.replace(result, delivered, readers)


def _move(
    program: Program,
    place: Place,
    value: Value,
    mesh: Mesh,
    route: tuple[Dims, Dims],
    as_integers: bool,
) -> Value:
    bits = wire.encode(program, place, value, as_integers)
    for dims in route:
        bits = constrain(program, place, bits, mesh, dims)
    return wire.decode(program, place, bits, value.dtype)


def _add_table_afterwards(program: Program, scatter: Node) -> None:
    """Only the updates go on the wire; the table that they are added to is not rounded."""
    table, result = scatter.inputs[0], scatter.output
    program.interpose(result, lambda place: program.apply(place, "add", table, result))
    empty = program.zeros(Place.before(scatter), table.shape, table.dtype)
    program.set_input(scatter, 0, empty)


def _sum_of_parts(program: Program, op: ShardedOp) -> Sum:
    node, mesh, plan = op.node, op.mesh, op.plan
    term = partial_sum(program, node, {i: node.inputs[i] for i in op.sources}, mesh, plan)
    cuts = tuple((axis, mesh.count(axes)) for axis, axes in plan.cuts)
    groups = Groups.of(mesh.groups(plan.group))
    return Sum((node,), (term,), groups, cuts, mesh, plan.total, op.varying.union(*term.dims))


# Make each device compute its own part of a sum that automatic sharding would all-reduce.


def partial_sum(
    program: Program, node: Node, operands: dict[int, Value], mesh: Mesh, plan: ShardingPlan
) -> Summand:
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
    return Summand(node, parts, shape, dims)


def _copy(
    program: Program, place: Place, node: Node, inputs: dict[int, Value], shape: Shape
) -> Value:
    ordered = [inputs[index] for index in range(len(inputs))]
    copy = program.clone(place, node, ordered, [tensor(shape, node.output.dtype)])
    program.inherit_id(copy, node)
    program.remove_attribute(copy, "sdy.sharding")
    return copy.output


def _first_rows(program: Program, place: Place, node: Node, shards: int) -> Value:
    rows = node.inputs[0].shape[lookup_of(node).indexed[0]]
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
    axis = lookup_of(gather).indexed[0]
    clamped = _clamp(program, place, indices, gather.inputs[0].shape[axis] - 1)
    shifted = _subtract(program, place, clamped, first_row)
    rows = _copy(program, place, gather, {0: table, 1: shifted}, shape)
    sizes = map(min, gather.attribute("slice_sizes"), table.shape)
    program.set_attribute(rows.producer, "slice_sizes", list(sizes))
    is_here = program.equal(place, shifted, _clamp(program, place, shifted, table.shape[axis] - 1))
    outside = [axis for axis in range(len(shape)) if axis not in lookup_of(gather).window]
    is_here = program.reshape(place, is_here, [shape[axis] for axis in outside])
    choices = [program.broadcast(place, is_here, shape, outside), rows]
    choices.append(program.zeros(place, shape, rows.dtype))
    return program.apply(place, "select", *choices)


def _index_type(indices: Value) -> type[np.signedinteger]:
    return np.int32 if indices.dtype == "i32" else np.int64


def _clamp(program: Program, place: Place, indices: Value, last: int) -> Value:
    low, high = (program.constant(place, _index_type(indices)(n)) for n in (0, last))
    return program.create(place, "clamp", [low, indices, high], [indices.handle.type]).output


def _subtract(program: Program, place: Place, indices: Value, first_row: Value) -> Value:
    offset = program.broadcast(place, program.reshape(place, first_row, ()), indices.shape)
    return program.apply(place, "subtract", indices, offset)
