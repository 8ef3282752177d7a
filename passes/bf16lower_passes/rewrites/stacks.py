"""The arrays in which a `scan` saves values for its backward pass, and how to do without one."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Block, Node, Place, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import origin, readers
from bf16lower_passes.rewrites.tiling import splitting

_Line = tuple[float, float]  # An index's first value in its loop, and its stride.
Fetch = Callable[[Value], Value]  # From a value of the writing loop to the same in a reading one.


@dataclass(frozen=True)
class Stack:
    """An array of which one loop writes each row once, and other loops only read rows."""

    write: Node
    order: _Line
    links: list[Node]  # Those that carry it, the writing loop's first.
    reads: dict[Node, _Line]

    @property
    def row(self) -> Value:
        return self.write.inputs[1]

    @property
    def saved(self) -> Value:
        """The row, without its leading axis of 1."""
        node = self.row.producer
        if node.name == "reshape" or (
            node.name == "broadcast_in_dim"
            and list(node.attribute("broadcast_dimensions")) == list(range(1, len(self.row.shape)))
            and node.inputs[0].size == self.row.size
        ):
            return node.inputs[0]
        return self.row


def stacks_of(program: Program, block: Block) -> list[Stack]:
    """The stacks that `block` writes, if it is a loop's body."""
    if block.owner is None or block.owner.name != "while":
        return []
    found = (_stack(program, link) for link in block.owner.links if link.is_carry)
    return [stack for stack in found if stack is not None]


def recompute_stacked(
    program: Program,
    stacks: list[Stack],
    dropped: list[Stack],
    rebuild: Callable[[Place, list[Value], Fetch], list[Value]],
) -> None:
    """Remove the `dropped` among one loop's `stacks`, and `rebuild` their rows where they are read.

    What `rebuild` fetches from the writing loop's body is stacked, if it is not so already.
    """
    kept = {(stack.saved, stack.order): stack.links[0].outputs[2] for stack in stacks}
    for stack in dropped:
        kept.pop((stack.saved, stack.order), None)
    groups: dict[tuple[Block, _Line, _Line], list[tuple[Stack, Node]]] = defaultdict(list)
    for stack in dropped:
        for read, order in stack.reads.items():
            groups[read.block, stack.order, order].append((stack, read))
    for (block, _, _), group in groups.items():
        reads = {read for _, read in group}
        first = next(node for node in program.ops_of(block) if node in reads)
        place, stack = Place.before(first), group[0][0]

        def fetch(
            value: Value, at: Place = place, like: Stack = stack, read: Node = first
        ) -> Value:
            while value.producer.name == "while" and value.producer.is_invariant:
                value = value.producer.inputs[0]
            if value.block is not like.write.block:
                return value
            if (value, like.order) not in kept:
                kept[value, like.order] = _add_stack(program, like, value)
            return read_row(program, at, kept[value, like.order], read.inputs[1])

        rows = rebuild(place, [each.saved for each, _ in group], fetch)
        for (_, read), row in zip(group, rows, strict=True):
            program.replace(read.output, program.reshape(place, row, read.output.shape))
        for _, read in group:
            program.erase(read)
    for stack in dropped:
        remove_stack(program, stack)


def remove_stack(program: Program, stack: Stack) -> None:
    """Delete a scan's stack that nothing reads any more."""
    row, initial = stack.row, stack.links[0].inputs[0]
    for link in reversed(stack.links):
        splitting.retire(program, link)
    program.erase(stack.write)
    splitting.erase_dead(program, [row, initial])


def can_be_stacked(value: Value) -> bool:
    return value.is_static and bool(value.dtype) and not value.dtype.startswith("complex")


def blank_stack(program: Program, place: Place, like: Value, rows: int) -> Value:
    return program.broadcast(place, program.zeros(place, (), like.dtype), (rows, *like.shape))


def write_row(program: Program, place: Place, stack: Value, value: Value, index: Value) -> Value:
    row = program.reshape(place, value, (1, *stack.shape[1:]))
    corner = _corner(program, place, index, len(stack.shape))
    return program.update_slice(place, stack, row, corner)


def read_row(program: Program, place: Place, stack: Value, index: Value) -> Value:
    corner = _corner(program, place, index, len(stack.shape))
    row = program.dynamic_slice(place, stack, corner, (1, *stack.shape[1:]))
    return program.reshape(place, row, stack.shape[1:])


def _add_stack(program: Program, like: Stack, value: Value) -> Value:
    loop = splitting.owner_of(program, like.links[0])
    blank = blank_stack(program, Place.before(loop), value, like.write.output.shape[0])
    held = program.pass_into(loop, blank, blank.handle.type)
    place = Place.before(loop.regions[1].terminator)
    program.set_input(
        held.producer, 1, write_row(program, place, held, value, like.write.inputs[2])
    )
    return held.producer.outputs[2]


def _corner(program: Program, place: Place, index: Value, rank: int) -> list[Value]:
    return [index, *[program.zeros(place, (), index.dtype)] * (rank - 1)]


def _stack(program: Program, link: Node) -> Stack | None:
    write, (tested, held, whole) = link.inputs[1].producer, link.outputs
    if write.name != "dynamic_update_slice" or not whole.shape or not whole.is_static:
        return None
    row_shape = (1, *whole.shape[1:])
    is_private = not tested.users and held.users == [write] and write.output.users == [link]
    if not is_private or write.inputs[0] is not held or write.inputs[1].shape != row_shape:
        return None
    count, order = whole.shape[0], _line(program, write.inputs[2])
    trips = program.scalars.trip_count(splitting.owner_of(program, link))
    if order is None or trips != count or order not in ((0, 1), (count - 1, -1)):
        return None
    links, reads = [link], {}
    for user in whole.users:  # A loop that is handed it, or an op inside a loop.
        is_handed = user.name == "while" and user.is_invariant and user.block is link.block
        if is_handed and (user.outputs[0].users or user.outputs[2].users):
            return None
        links += [user] * is_handed
        for read in readers(user) if is_handed else [user]:
            is_row = read.name == "dynamic_slice" and read.output.shape == row_shape
            loop = read.block.owner
            if not is_row or loop is None or loop.block is not link.block:
                return None
            if (line := _line(program, read.inputs[1])) is None:
                return None
            reads[read] = line
    return Stack(write, order, links, reads)


def _line(program: Program, index: Value) -> _Line | None:
    """`index`, if it is its own loop's counter, or the negative of that, plus a constant."""
    known, block, offset, sign = program.scalars.known, index.block, 0.0, 1.0
    while (node := index.producer).name in ("add", "subtract"):
        left, right = node.inputs
        turn = -1 if node.name == "subtract" else 1
        if right in known:
            index, offset = left, offset + sign * turn * known[right]
        elif left in known:
            index, offset, sign = right, offset + sign * known[left], sign * turn
        else:
            return None
    if not node.is_carry or index is not node.outputs[1] or index.block is not block:
        return None
    start, stepped = node.inputs[0], node.inputs[1].producer
    if stepped.name != "add" or origin(stepped.inputs[0], (Role.LAYOUT,)) is not index:
        return None
    if start not in known or known.get(stepped.inputs[1]) != 1:
        return None
    return offset + sign * known[start], sign
