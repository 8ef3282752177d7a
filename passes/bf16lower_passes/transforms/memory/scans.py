"""Make a `scan` stack less for its backward pass: only anchors, only its carry, or less still."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from bf16lower_passes.analysis.memory import Liveness, MemoryBudget, Work
from bf16lower_passes.analysis.memory.steps import Array, is_table
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir.nodes import Node, Place, Value
from bf16lower_passes.ir.walks import walk
from bf16lower_passes.rewrites.copies import (
    copy_ops,
    has_repeats,
    is_repeatable,
    ops_behind,
    record_recomputed,
    repeat_ops,
)
from bf16lower_passes.rewrites.loops import counted_loop
from bf16lower_passes.rewrites.stacks import (
    Fetch,
    Stack,
    blank_stack,
    can_be_stacked,
    read_row,
    recompute_stacked,
    remove_stack,
    stacks_of,
    write_row,
)
from bf16lower_passes.targets import Target
from bf16lower_passes.transforms.memory.tape import Anchors

_SMALLEST_SHARE = 0.002  # Of the peak, for a loop's stacks to be worth any work.
_LEAST_GAIN = 0.1
_MOST_DEGREES = 32


@dataclass(frozen=True)
class _Choice:
    """What one loop is to stack."""

    size: float  # The bytes that it then holds.
    kept: frozenset[Value] | None = None  # None for what it stacks now.
    chunk: int = 0  # If not 0, it stacks these for only so many steps at a time.


def restack(program: Program, target: Target, budget: MemoryBudget, done: set[Node]) -> bool:
    """Returns whether any loop changed, and joined `done`. Loops inside it wait a round."""
    if not budget.is_short:
        return False
    liveness, work = program.analysis(Liveness, target), Work(program)
    excess = budget.peak - budget.allowed
    alive = {array.value for array in liveness.alive_at_peak()}
    chosen: dict[Node, _Choice] = {}
    for loop in _loops(program):
        stacks = [stack for stack in stacks_of(program, loop.regions[1]) if stack.reads]
        size = sum(liveness.size_of(stack.write.output) for stack in stacks)
        is_held = any(stack.links[0].outputs[2] in alive for stack in stacks)
        is_deferred = loop in done or any(block.owner in chosen for block in loop.block.enclosing())
        if excess > 0 and is_held and not is_deferred and size > _SMALLEST_SHARE * budget.peak:
            choice = _choose(program, liveness, work, stacks, size - excess)
            is_third = has_repeats(program, loop.regions[1])
            least = budget.worth_a_third_run if is_third else _LEAST_GAIN * size
            if size - choice.size >= min(least, excess):
                chosen[loop], excess = choice, excess - size + choice.size
    for loop, choice in chosen.items():
        if choice.kept is not None:
            _stack_only(program, loop, choice.kept, work)
        if choice.chunk:
            _chunk(program, loop, choice.chunk, work)
    if chosen:
        _remove_unread_stacks(program)
    done.update(chosen)
    return bool(chosen)


@exact(Rewrite.SCAN_CHUNKS)
def _chunk(program: Program, loop: Node, steps: int, work: Work) -> None:
    if chunks := Chunks.of(program, loop):
        chunks.apply(steps, work)


@exact(Rewrite.SCAN_STACKS)
def _remove_unread_stacks(program: Program) -> None:
    for loop in _loops(program):
        for stack in stacks_of(program, loop.regions[1]) if loop.links[0].outputs else ():
            if not stack.reads:  # A copy of this loop fills it now.
                remove_stack(program, stack)


def _loops(program: Program) -> list[Node]:
    return [
        node for node in program.in_order() if node.name == "while" and node.regions and node.links
    ]


def _choose(
    program: Program, liveness: Liveness, work: Work, stacks: list[Stack], allowed: float
) -> _Choice:
    """The first that fits, of those that cost more and more. Or else the smallest."""
    body, trips = stacks[0].write.block, stacks[0].write.output.shape[0]
    listing = liveness.listing(body)
    arrays = {a.value: a for step in listing.steps for a in (*step.inputs, *step.outputs)}
    carried = {a for v, a in arrays.items() if v in body.arguments and v.producer.is_carry}
    anchors = Anchors(program, listing, 0, carried)
    saved = [arrays.get(stack.saved) or arrays[stack.row] for stack in stacks]
    unavoidable = carried | {
        array for array in anchors.fixed if array.maker and not is_table(array.maker)
    }

    def keeping(given: set[Array]) -> list[Array]:
        return [array for array in anchors.needed_for(saved, given) if array in given]

    def row_bytes(kept: list[Array]) -> float:
        return sum(a.size if can_be_stacked(a.value) else math.inf for a in kept)

    first = keeping(anchors.anchors | unavoidable)
    row, now = row_bytes(first), row_bytes(saved)
    order = anchors.cheapest_first([a for a in first if a not in unavoidable], set(first), work)
    choices = []
    for count in sorted({len(order) * n // _MOST_DEGREES for n in range(_MOST_DEGREES + 1)}):
        kept = keeping(set(first).difference(order[:count]) | unavoidable)
        # The backward loop also holds one step's worth of what it computes.
        choices.append(_Choice(trips * row_bytes(kept) + now, frozenset(a.value for a in kept)))
    if row and body.owner and (chunks := Chunks.of(program, body.owner)):
        carry, row = sum(map(liveness.size_of, chunks.carried)), min(row, now)
        steps = round(math.sqrt(trips * carry / row))
        size = (trips / max(steps, 1) + 1) * carry + steps * row + now
        # Unlike the others, this runs the last ops of each step again too.
        if steps > 1 and size <= max(allowed, (min(choice.size for choice in choices) + now) / 2):
            choices.append(_Choice(size, choices[0].kept if row < now else None, steps))
    return min(choices, key=lambda choice: max(choice.size, allowed))


@exact(Rewrite.SCAN_STACKS)
def _stack_only(program: Program, loop: Node, kept: frozenset[Value], work: Work) -> None:
    body = loop.regions[1]
    stacks = [stack for stack in stacks_of(program, body) if stack.reads]
    runs = work.runs(body)

    def rebuild(place: Place, values: list[Value], fetch: Fetch) -> list[Value]:
        ops, sources = ops_behind(program, body, values, kept)
        copies = {value: fetch(value) for value in sources}
        repeat_ops(program, place, ops, copies)
        for node in ops:
            record_recomputed(program, node, work.flops(node) * runs)
        return [copies[value] for value in values]

    text = "it stacks less, and its backward loop computes the rest again"
    program.record("rewritten", loop, Reason("restacked", text))
    recompute_stacked(program, stacks, [s for s in stacks if s.saved not in kept], rebuild)


# Save a long `scan`'s carry only every few steps, and run each chunk again for its gradient.
#
# The backward loop becomes a loop over chunks that holds two: the forward steps, and their
# gradients. So the forward pass runs twice, and memory grows as the square root of its length.


@dataclass(frozen=True)
class Chunks:
    """A loop whose stacks one other loop reads, last row first."""

    program: Program
    forward: Node
    backward: Node
    stacks: list[Stack]
    carried: list[Value]  # The arguments of the forward body that its stacked rows depend on.
    ops: list[Node]  # Those that compute the rows, and these carries.

    @classmethod
    def of(cls, program: Program, loop: Node) -> Chunks | None:
        body = loop.regions[1]
        stacks = [stack for stack in stacks_of(program, body) if stack.reads]
        readers = {read.block.owner for stack in stacks for read in stack.reads}
        if len(readers) != 1 or (backward := readers.pop()) is None:
            return None
        trips = stacks[0].write.output.shape[0]
        is_reversed = program.scalars.trip_count(backward) == trips and all(
            read.block is backward.regions[1] and order == (trips - 1 - s.order[0], -s.order[1])
            for s in stacks
            for read, order in s.reads.items()
        )

        def needs(values: list[Value]) -> list[Value]:
            sources = ops_behind(program, body, values)[1]
            return [value for value in sources if value.block is body and value.producer.is_carry]

        rows = [stack.row for stack in stacks]
        carried = walk(needs(rows), lambda value: needs(value.producer.inputs[1:]))
        ops, _ = ops_behind(program, body, rows + [value.producer.inputs[1] for value in carried])
        is_pure = all(is_repeatable(program, node) for node in ops)
        if is_reversed and is_pure and all(map(can_be_stacked, carried)):
            return cls(program, loop, backward, stacks, carried, ops)
        return None

    def apply(self, steps: int, work: Work) -> None:
        program, trips = self.program, self.stacks[0].write.output.shape[0]
        text = f"its carry is saved every {steps} steps, and the steps between run again"
        program.record("rewritten", self.forward, Reason("scan-chunked", text))
        for node in self.ops:
            record_recomputed(program, node, work.flops(node) * work.runs(node.block))
        saved, place = self._save_carries(trips, steps), Place.before(self.backward)
        carries = [link for link in self.backward.links if link.is_carry]
        state = [link.inputs[0] for link in carries]
        whole, rest = divmod(trips, steps)
        if rest:
            state = self._chunk(place, saved, program.integer(place, whole), rest, state)
        inside, number, links = counted_loop(program, place, whole, state)
        index = program.apply(inside, "subtract", program.integer(inside, whole - 1), number)
        state = self._chunk(inside, saved, index, steps, [link.outputs[1] for link in links])
        for old, link, value in zip(carries, links, state, strict=True):
            program.set_input(link, 1, value)
            program.replace(old.outputs[2], link.outputs[2])
        for link in set(self.backward.links).difference(carries):
            program.replace(link.outputs[2], link.inputs[0])
        program.erase(self.backward)
        for stack in self.stacks:
            remove_stack(program, dataclasses.replace(stack, links=stack.links[:1]))

    def _save_carries(self, trips: int, steps: int) -> list[Value]:
        """Step `t` writes row ⌈t / steps⌉, so the last to write a row is the first of its chunk."""
        program, loop = self.program, self.forward
        start = program.integer(Place.before(loop), steps - 1)
        count = program.pass_into(loop, start, start.handle.type)
        blanks = [
            blank_stack(program, Place.before(loop), value, (trips + steps - 2) // steps + 1)
            for value in self.carried
        ]
        held = [program.pass_into(loop, blank, blank.handle.type) for blank in blanks]
        place = Place.before(loop.regions[1].terminator)
        row = program.apply(place, "divide", count, program.integer(place, steps))
        following = program.apply(place, "add", count, program.integer(place, 1))
        program.set_input(count.producer, 1, following)
        for stack, value in zip(held, self.carried, strict=True):
            program.set_input(stack.producer, 1, write_row(program, place, stack, value, row))
        return [stack.producer.outputs[2] for stack in held]

    def _chunk(
        self, place: Place, saved: list[Value], index: Value, steps: int, state: list[Value]
    ) -> list[Value]:
        """Run `steps` forward from row `index` of what is `saved`, and then `state` back."""
        program, count = self.program, len(saved)
        starts = [read_row(program, place, stack, index) for stack in saved]
        blanks = [blank_stack(program, place, stack.saved, steps) for stack in self.stacks]
        inside, number, links = counted_loop(program, place, steps, starts + blanks)
        copies = _invariants(self.forward)
        copies.update(zip(self.carried, (link.outputs[1] for link in links), strict=False))
        repeat_ops(program, inside, self.ops, copies)
        for link, value in zip(links, self.carried, strict=False):
            yielded = value.producer.inputs[1]
            program.set_input(link, 1, copies.get(yielded, yielded))
        filled = {}
        for link, stack in zip(links[count:], self.stacks, strict=True):
            row = copies.get(stack.row, stack.row)
            program.set_input(link, 1, write_row(program, inside, link.outputs[1], row, number))
            filled.update(dict.fromkeys(stack.reads, link.outputs[2]))

        inside, number, links = counted_loop(program, place, steps, state)
        carries = [link for link in self.backward.links if link.is_carry]
        copies = _invariants(self.backward)
        copies.update(
            (old.outputs[1], new.outputs[1]) for old, new in zip(carries, links, strict=True)
        )
        at = program.apply(inside, "subtract", program.integer(inside, steps - 1), number)
        for read, whole in filled.items():
            row = read_row(program, inside, whole, at)
            copies[read.output] = program.reshape(inside, row, read.output.shape)
        ops = program.ops_of(self.backward.regions[1])[:-1]
        copy_ops(program, inside, [node for node in ops if node not in filled], copies)
        for old, new in zip(carries, links, strict=True):
            program.set_input(new, 1, copies.get(old.inputs[1], old.inputs[1]))
        return [link.outputs[2] for link in links]


def _invariants(loop: Node) -> dict[Value, Value]:
    return {link.outputs[1]: link.inputs[0] for link in loop.links if link.is_invariant}
