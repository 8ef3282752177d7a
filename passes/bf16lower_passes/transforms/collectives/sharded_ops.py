"""Spell out what an automatically sharded op sends, so that it can go on the 16-bit wire."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Block, Node, Place, Value
from bf16lower_passes.ir.replica_groups import Groups
from bf16lower_passes.ir.shardings import CONSTRAINTS, Dims, Mesh, constrain
from bf16lower_passes.transforms.collectives import wire
from bf16lower_passes.transforms.collectives.partial_sums import partial_sum
from bf16lower_passes.transforms.collectives.partitioning import Plan
from bf16lower_passes.transforms.collectives.sums import Sum


@dataclass
class ShardedOp:
    """An op that automatic sharding splits, with its plan."""

    node: Node
    mesh: Mesh
    plan: Plan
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
        program.replace(constraint.output, constraint.inputs[0])
        program.erase(constraint)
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
    readers = list(result.users)
    total = program.create(Place.after(result), "add", [table, result], [table.handle.type])
    program.replace(result, total.output, readers)
    empty = program.zeros(Place.before(scatter), table.shape, table.dtype)
    program.set_input(scatter, 0, empty)


def _sum_of_parts(program: Program, op: ShardedOp) -> Sum:
    node, mesh, plan = op.node, op.mesh, op.plan
    term = partial_sum(program, node, {i: node.inputs[i] for i in op.sources}, mesh, plan)
    cuts = tuple((axis, mesh.count(axes)) for axis, axes in plan.cuts)
    groups = Groups.of(mesh.groups(plan.group))
    return Sum((node,), (term,), groups, cuts, mesh, plan.total, op.varying.union(*term.dims))
