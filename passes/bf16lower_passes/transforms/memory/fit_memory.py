"""--bf16-fit-memory: cast weights where they are used, and recompute what does not fit.

This runs last, so every budget gets the same roundings, and the plan sees what XLA will see.
"""

from __future__ import annotations

from jaxlib.mlir import ir

from bf16lower_passes.analysis.memory import Liveness, MemoryBudget, Work
from bf16lower_passes.analysis.memory.budget import FITTED
from bf16lower_passes.analysis.memory.steps import (
    COSTLY,
    Array,
    Listing,
    bodies_of,
    kind_of,
    needed_steps,
    results_of,
)
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.budgets import byte_size
from bf16lower_passes.decisions import PACED, Reason
from bf16lower_passes.declarations import FitMemory
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir.nodes import Block, Mark, Node, Place, Value
from bf16lower_passes.ir.shardings import MANUAL
from bf16lower_passes.rewrites.copies import copy_op, is_repeatable, record_recomputed, rewire
from bf16lower_passes.rewrites.tiling.steps import owner_of
from bf16lower_passes.targets import HARDWARE
from bf16lower_passes.transforms.memory.planning import Planner, Trial
from bf16lower_passes.transforms.memory.replay import Replay

_SMALLEST_SHARE = 0.05  # Of the peak, for a loop's body or a branch to be worth a plan.
_PACED = "casts and elementwise results are made where they are used, and are not held"


def run(program: Program, options: FitMemory) -> None:
    room = MemoryBudget(program, options.target, options.memory_budget)
    if room.is_tight:
        _recompute(program, program.analysis(Liveness, options.target), room)
    if room.is_short and program.version:
        program.module.operation.attributes[FITTED] = ir.StringAttr.get(str(options.memory_budget))
    explain_large_values(program, options, room.is_short)


@exact(Rewrite.RECOMPUTATION)
def _recompute(program: Program, liveness: Liveness, room: MemoryBudget) -> None:
    work = Work(program)
    for block, trial in _plans(program, liveness, room, work).items():
        costly = [node for node in program.ops_of(block) if kind_of(node) == COSTLY]
        flops = {node: work.flops(node) * work.runs(block) for node in costly}
        for node in apply(program, block, trial.replay):
            record_recomputed(program, node, flops.get(node, 0))
        program.record("rewritten", None, Reason(PACED, _PACED))


def _plans(
    program: Program, liveness: Liveness, room: MemoryBudget, work: Work
) -> dict[Block, Trial]:
    """For the function, and for the regions of its ops. Inner blocks come first."""
    plans: dict[Block, Trial] = {}

    def fit(block: Block, allowed: float) -> int:
        timeline = liveness.timeline(block)
        if timeline.peak <= allowed:
            return timeline.peak
        for step, live in zip(timeline.kernels, timeline.live, strict=True):
            if step.node and live > allowed and step.scratch > _SMALLEST_SHARE * room.peak:
                left = max(allowed - (live - step.scratch), allowed / 4)
                step.scratch = max(fit(body, left) for body in bodies_of(step.node))
        if not any(step.kind == COSTLY for step in timeline.kernels):
            return timeline.peak  # There is nothing to hold a step back with.
        planner = Planner(program, liveness, block, work)
        if planner.peak > allowed and (trial := planner.best(allowed, room)):
            plans[block] = trial
            return trial.peak
        return planner.peak

    fit(liveness.body, room.goal)
    return plans


# Make a block do what a replay of it says.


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
            copied = [each for each in copied if each is not node]  # It has only moved.
    return copied


# Say why each large value at the peak is still held whole, and what would change that.

_LARGE_SHARE = 0.1  # Of the peak.
_SMALLER = "use a smaller batch, or shard it over more devices"


def explain_large_values(program: Program, options: FitMemory, was_short: bool) -> None:
    liveness, budget = program.analysis(Liveness, options.target), options.memory_budget
    least = _LARGE_SHARE * liveness.temporaries
    is_over = isinstance(budget, int) and liveness.arguments + liveness.temporaries > budget
    if not is_over:
        least = max(least, HARDWARE[options.target].large_bytes)
    for array in liveness.alive_at_peak() if liveness.temporaries >= least else ():
        if array.size >= least and array.maker and array.maker.node:
            why, remedy = _why(program, array.maker.node, was_short)
            text = f"its result of {byte_size(array.size)} is held whole, since {why}"
            program.record("kept", array.maker.node, Reason("held-whole", text, remedy))


def _why(program: Program, node: Node, was_short: bool) -> tuple[str, str]:
    if not was_short:
        return "no budget is exceeded", 'set memory_budget to a size, or to "min"'
    if not is_repeatable(program, node):
        why = "it comes from a callback, an effect or a generator that must not run twice"
        return why, "move that out of the step, or make its result smaller"
    if node.name == "while":
        return "a loop carries it", "use fewer steps or a smaller carry, or jax.checkpoint the loop"
    if node.name == MANUAL:
        return "it leaves a shard_map", "compute the loss inside that shard_map"
    return "one op needs all of it at once", _SMALLER
