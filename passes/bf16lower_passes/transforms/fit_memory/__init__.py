"""--bf16-fit-memory: cast weights where they are used, and recompute what does not fit.

This runs last, so every budget gets the same roundings, and the plan sees what XLA will see.
"""

from jaxlib.mlir import ir

from bf16lower_passes.analysis.memory import Liveness, Room, Work
from bf16lower_passes.analysis.memory.room import FITTED
from bf16lower_passes.analysis.memory.steps import COSTLY, bodies_of, kind_of
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import PACED, Reason
from bf16lower_passes.declarations import FitMemory
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir.nodes import Block
from bf16lower_passes.rewrites.copies import record_recomputed
from bf16lower_passes.transforms.fit_memory.applying import apply
from bf16lower_passes.transforms.fit_memory.left_whole import explain_large_values
from bf16lower_passes.transforms.fit_memory.planning import Planner, Trial

_SMALLEST_SHARE = 0.05  # Of the peak, for a loop's body or a branch to be worth a plan.
_PACED = "casts and elementwise results are made where they are used, and are not held"


def run(program: Program, options: FitMemory) -> None:
    room = Room(program, options.target, options.memory_budget)
    if room.is_tight:
        _recompute(program, program.analysis(Liveness, options.target), room)
    if room.is_short and program.version:
        program.module.operation.attributes[FITTED] = ir.StringAttr.get(str(options.memory_budget))
    explain_large_values(program, options, room.is_short)


@exact(Rewrite.RECOMPUTATION)
def _recompute(program: Program, liveness: Liveness, room: Room) -> None:
    work = Work(program)
    for block, trial in _plans(program, liveness, room, work).items():
        costly = [node for node in program.ops_of(block) if kind_of(node) == COSTLY]
        flops = {node: work.flops(node) * work.runs(block) for node in costly}
        for node in apply(program, block, trial.replay):
            record_recomputed(program, node, flops.get(node, 0))
        program.record("rewritten", None, Reason(PACED, _PACED))


def _plans(program: Program, liveness: Liveness, room: Room, work: Work) -> dict[Block, Trial]:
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
