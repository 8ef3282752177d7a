"""Make a block do what a replay of it says."""

from bf16lower_passes.analysis.memory.steps import Array, Listing, needed_steps, results_of
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.marks import Mark
from bf16lower_passes.ir.nodes import Block, Node, Place, Value
from bf16lower_passes.rewrites.copies import copy_op, is_repeatable, rewire
from bf16lower_passes.rewrites.tiling.steps import owner_of
from bf16lower_passes.transforms.fit_memory.replay import Replay


def apply(program: Program, block: Block, replay: Replay) -> list[Node]:
    """Returns the ops that run again, once for each copy."""
    steps = replay.listing.steps
    pinned = [s for s in replay.originals if s.node and not is_repeatable(program, s.node)]
    ends = replay.listing.results + [array for step in pinned for array in step.outputs]
    needed = set(needed_steps(Listing(steps, ends)))
    values: dict[Array, Value] = {}
    place = Place.before(block.terminator)._replace(neighbour=None)
    # An op is copied as it stands, so the originals get their new inputs last.
    copied, rewired = [], []
    for step in steps:
        inputs = [values.get(array, array.value) for array in step.inputs]
        pairs = [(array.value, value) for array, value in zip(step.inputs, inputs, strict=True)]
        if step.node and step in replay.originals:
            program.move_before(step.node, block.terminator)
            rewired += [(step.node, pairs)] * (step in needed)
        elif step in needed:
            if step.node is None:
                made = program.barriers(place, inputs)
                program.mark(owner_of(program, made[0].producer), Mark.PACED)
            else:
                made = copy_op(program, place, step.node, dict(pairs))
                copied.append(step.node)
            values.update(zip(step.outputs, made, strict=True))
    for node, pairs in rewired:
        rewire(program, node, pairs)
    for node in (s.node for s in reversed(replay.originals) if s.node and s not in needed):
        if not any(value.users for value in results_of(program, node)):
            program.erase(node)
    return copied
