"""Find the plan that fits a block into the room that it has, for the least work."""

import bisect
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from bf16lower_passes.analysis.host_memory import host_values
from bf16lower_passes.analysis.memory import Liveness, MemoryBudget, Work
from bf16lower_passes.analysis.memory.steps import Array, needed_steps
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Block
from bf16lower_passes.rewrites.copies import has_repeats
from bf16lower_passes.transforms.memory.replay import Plan, Replay, replay
from bf16lower_passes.transforms.memory.tape import Tape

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

    def best(self, allowed: float, room: MemoryBudget) -> Trial | None:
        """If none fits, the one that comes nearest. None if no plan gains anything."""
        found = self._try(Plan())
        if found.peak > allowed and self._tape.saved:
            families = [self._rebuilding()]
            if room.is_short and families[0](_MOST_DEGREES).peak > allowed:
                families += map(self._recomputing, self._stretch_counts())
            ends = {family: family(_MOST_DEGREES) for family in families}
            if self._has_repeats:
                bar = max(allowed, ends[families[0]].peak - room.worth_a_third_run)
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
