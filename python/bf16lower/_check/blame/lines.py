"""Find the source line behind a wrong result. Each search compiles once, and bisects."""

import bisect
import dataclasses

from bf16lower._check.trials import Trials
from bf16lower_passes.decisions import Decision
from bf16lower_passes.declarations import Pass
from bf16lower_passes.judging import Judge
from bf16lower_passes.transforms.gate_lines import GateLines
from bf16lower_passes.transforms.gate_nans import GateNans


def worst_line(trials: Trials, judge: Judge) -> Decision | None:
    """The line whose 16-bit values give the most error. None if it is wrong without them too."""
    # Stochastic rounding and the wire round by integer ops, which no switch reaches.
    policy = dataclasses.replace(trials.settings.policy, rounding="nearest", collectives=False)
    run, decisions = trials.switched(2, policy=policy, probe=GateLines())
    lines = _of(GateLines, decisions)
    if not lines or judge.excess(run([0, 0])) > 1:
        return None
    start, stop = 0, len(lines)
    while stop - start > 1:
        middle = (start + stop) // 2
        halves = (start, middle), (middle, stop)
        start, stop = max(halves, key=lambda half: judge.excess(run(half)))
    return lines[start]


def first_non_finite(trials: Trials, judge: Judge) -> Decision | None:
    """The first op that makes a NaN or an infinity which reaches a result."""
    run, decisions = trials.switched(2, probe=GateNans())
    ops = _of(GateNans, decisions)

    def is_spoiled(count: int) -> bool:
        return any(v.is_spoiled for v in judge.verdicts(run([0, count])))

    count = bisect.bisect_left(range(len(ops) + 1), True, key=is_spoiled)
    return ops[count - 1] if 0 < count <= len(ops) else None


def _of(probe: type[Pass], decisions: tuple[Decision, ...]) -> list[Decision]:
    return [decision for decision in decisions if decision.stage == probe.flag()]
