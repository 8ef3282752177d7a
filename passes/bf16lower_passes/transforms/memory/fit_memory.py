"""--bf16-fit-memory: cast weights where they are used, and recompute what does not fit.

This runs last, so every budget gets the same roundings, and the plan sees what XLA will see.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from jaxlib.mlir import ir

from bf16lower_passes.analysis.host_memory import host_values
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
from bf16lower_passes.rewrites.copies import (
    copy_op,
    has_repeats,
    is_repeatable,
    record_recomputed,
    rewire,
)
from bf16lower_passes.rewrites.tiling.splitting import owner_of
from bf16lower_passes.targets import HARDWARE
from bf16lower_passes.transforms.memory.replay import Plan, Replay, replay
from bf16lower_passes.transforms.memory.tape import Tape

_SMALLEST_SHARE = 0.05  # Of the peak, for a loop's body or a branch to be worth a plan.
_PACED = "casts and elementwise results are made where they are used, and are not held"


def run(program: Program, options: FitMemory) -> None:
    budget = MemoryBudget(program, options.target, options.memory_budget)
    if budget.is_tight:
        _recompute(program, program.analysis(Liveness, options.target), budget)
    if budget.is_short and program.version:
        program.module.operation.attributes[FITTED] = ir.StringAttr.get(str(options.memory_budget))
    explain_large_values(program, options, budget.is_short)
    program.temporaries_as_planned = program.analysis(Liveness, options.target).temporaries


@exact(Rewrite.RECOMPUTATION)
def _recompute(program: Program, liveness: Liveness, budget: MemoryBudget) -> None:
    work = Work(program)
    for block, trial in _plans(program, liveness, budget, work).items():
        costly = [node for node in program.ops_of(block) if kind_of(node) == COSTLY]
        flops = {node: work.flops(node) * work.runs(block) for node in costly}
        for node in apply(program, block, trial.replay):
            record_recomputed(program, node, flops.get(node, 0))
        program.record("rewritten", None, Reason(PACED, _PACED))


def _plans(
    program: Program, liveness: Liveness, budget: MemoryBudget, work: Work
) -> dict[Block, Trial]:
    """For the function, and for the regions of its ops. Inner blocks come first."""
    plans: dict[Block, Trial] = {}

    def fit(block: Block, allowed: float) -> int:
        timeline = liveness.timeline(block)
        if timeline.peak <= allowed:
            return timeline.peak
        for step, live in zip(timeline.kernels, timeline.live, strict=True):
            if step.node and live > allowed and step.scratch > _SMALLEST_SHARE * budget.peak:
                left = max(allowed - (live - step.scratch), allowed / 4)
                step.scratch = max(fit(body, left) for body in bodies_of(step.node))
        if not any(step.kind == COSTLY for step in timeline.kernels):
            return timeline.peak  # There is nothing to hold a step back with.
        planner = Planner(program, liveness, block, work)
        if planner.peak > allowed and (trial := planner.best(allowed, budget)):
            plans[block] = trial
            return trial.peak
        return planner.peak

    fit(liveness.body, budget.goal)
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


# Find the plan that fits a block into the room that it has, for the least work.

_NEGLIGIBLE = 1.03  # No work is added for less memory than this.
_MOST_DEGREES = 32  # Of a plan. So the search takes the same number of trials at any depth.


@dataclass(frozen=True)
class Trial:
    """A plan's replay, with its peak in bytes and its estimated time."""

    replay: Replay
    peak: int
    time: float


class Planner:
    """Tries out plans for one block."""

    def __init__(self, program: Program, liveness: Liveness, block: Block, work: Work) -> None:
        self._liveness, self._work = liveness, work
        self.peak = liveness.simulate(liveness.listing(block)).peak
        self._tape = Tape(program, liveness.listing(block), self.peak)
        self._has_repeats = has_repeats(program, block)
        self._on_host = program.analysis(host_values)

    def best(self, allowed: float, budget: MemoryBudget) -> Trial | None:
        """If none fits, the one that comes nearest. None if no plan gains anything."""
        found = self._try(Plan())
        if found.peak > allowed and self._tape.saved:
            families = [self._rebuilding()]
            if budget.is_short and families[0](_MOST_DEGREES).peak > allowed:
                families += map(self._recomputing, self._stretch_counts())
            ends = {family: family(_MOST_DEGREES) for family in families}
            if self._has_repeats:
                bar = max(allowed, ends[families[0]].peak - budget.worth_a_third_run)
                ends = {f: t for f, t in ends.items() if f is families[0] or t.peak <= bar}
            goal = max(allowed, _NEGLIGIBLE * min(trial.peak for trial in ends.values()))
            if found.peak > goal:
                fitting = (family for family, trial in ends.items() if trial.peak <= goal)
                family = min(fitting, key=lambda family: ends[family].time)
                degrees = range(1, _MOST_DEGREES)
                found = family(1 + bisect.bisect(degrees, 0, key=lambda n: family(n).peak <= goal))
        is_gain = found.peak <= allowed or _NEGLIGIBLE * found.peak < self.peak
        return found if is_gain else None

    def _rebuilding(self) -> Callable[[int], Trial]:
        """Save only anchors, in more and more of the forward pass."""
        kept = frozenset(self._tape.kept_with(set()))
        last = max(map(self._tape.made_at, self._tape.saved)) + 1
        return functools.cache(lambda n: self._try(Plan(last * n // _MOST_DEGREES, kept)))

    def _recomputing(self, stretches: int) -> Callable[[int], Trial]:
        """Drop more and more of the anchors between cuts."""
        tape = self._tape
        cuts = tape.cuts(stretches)
        kept = {*tape.kept_with(cuts), *cuts}
        droppable = [a for a in tape.kept_with(cuts) if a in tape.forward and a not in cuts]
        order: list[Array] = tape.cheapest_first(droppable, kept, self._work)

        @functools.cache
        def trial(degree: int) -> Trial:
            dropped = frozenset(order[: math.ceil(len(order) * degree / _MOST_DEGREES)])
            return self._try(Plan(len(tape.position), frozenset(kept - dropped), dropped))

        return trial

    def _stretch_counts(self) -> list[int]:
        """Least is alive when the cuts together take as much as one stretch does."""
        saved = sum(array.size for array in self._tape.kept_with(set()))
        ideal = math.sqrt(len(self._tape.turns) * saved / self._tape.typical_cut)
        return sorted({max(2, round(ideal * factor)) for factor in (0.7, 1, 1.4, 2)})

    def _try(self, plan: Plan) -> Trial:
        written = replay(self._tape, plan, self._on_host)
        time = sum(self._work.time(s.node) for s in needed_steps(written.listing) if s.node)
        return Trial(written, self._liveness.simulate(written.listing).peak, time)
