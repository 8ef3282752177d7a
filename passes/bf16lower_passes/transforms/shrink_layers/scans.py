"""Make a `scan` stack less for its backward pass: only anchors, only its carry, or less still."""

import math
from dataclasses import dataclass

from bf16lower_passes.analysis.memory import Liveness, Room, Work
from bf16lower_passes.analysis.memory.steps import Array, is_table
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir.nodes import Node, Place, Value
from bf16lower_passes.rewrites.anchors import Anchors
from bf16lower_passes.rewrites.copies import has_repeats, ops_behind, record_recomputed, repeat_ops
from bf16lower_passes.rewrites.stacks import (
    Fetch,
    Stack,
    can_be_stacked,
    recompute_stacked,
    remove_stack,
    stacks_of,
)
from bf16lower_passes.targets import Target
from bf16lower_passes.transforms.shrink_layers.chunks import Chunks

_SMALLEST_SHARE = 0.002  # Of the peak, for a loop's stacks to be worth any work.
_LEAST_GAIN = 0.1
_MOST_DEGREES = 32


@dataclass(frozen=True)
class _Choice:
    """What one loop is to stack."""

    size: float  # The bytes that it then holds.
    kept: frozenset[Value] | None = None  # None for what it stacks now.
    chunk: int = 0  # If not 0, it stacks these for only so many steps at a time.


def restack(program: Program, target: Target, room: Room, done: set[Node]) -> bool:
    """Returns whether any loop changed, and joined `done`. Loops inside it wait a round."""
    if not room.is_short:
        return False
    liveness, work = program.analysis(Liveness, target), Work(program)
    excess = room.peak - room.allowed
    alive = {array.value for array in liveness.alive_at_peak()}
    chosen: dict[Node, _Choice] = {}
    for loop in _loops(program):
        stacks = [stack for stack in stacks_of(program, loop.regions[1]) if stack.reads]
        size = sum(liveness.size_of(stack.write.output) for stack in stacks)
        is_held = any(stack.links[0].outputs[2] in alive for stack in stacks)
        is_deferred = loop in done or any(block.owner in chosen for block in loop.block.enclosing())
        if excess > 0 and is_held and not is_deferred and size > _SMALLEST_SHARE * room.peak:
            choice = _choose(program, liveness, work, stacks, size - excess)
            is_third = has_repeats(program, loop.regions[1])
            least = room.worth_a_third_run if is_third else _LEAST_GAIN * size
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
