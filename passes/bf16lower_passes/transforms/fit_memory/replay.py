"""Write out a block's steps under a plan, with copies of what is not saved just where it is read.

XLA would merge a copy with its original, or run it at once. So after each costly step comes a
barrier, which ties what the next steps read from earlier to that step's result.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from bf16lower_passes.analysis.memory.steps import (
    BARRIER,
    COSTLY,
    UPDATE,
    Array,
    Listing,
    Step,
    is_table,
)
from bf16lower_passes.ir.nodes import Value
from bf16lower_passes.ir.op_table import COLLECTIVES
from bf16lower_passes.ir.walks import walk
from bf16lower_passes.transforms.fit_memory.tape import Tape

_SOON = 2  # An array is not made again if at most this many costly steps have run since its use.


@dataclass(frozen=True)
class Plan:
    """What is saved of the arrays that are made before step `end`. The others stay as they are."""

    end: int = 0
    kept: frozenset[Array] = frozenset()
    dropped: frozenset[Array] = frozenset()  # Anchors that are computed again, once.


@dataclass
class Replay:
    listing: Listing
    originals: dict[Step, Step] = field(default_factory=dict)  # Of the steps that are no copies.


def replay(tape: Tape, plan: Plan, on_host: set[Value]) -> Replay:
    return _Writer(tape, plan, on_host).write()


class _Writer:
    def __init__(self, tape: Tape, plan: Plan, on_host: set[Value]) -> None:
        self._tape, self._plan, self._on_host = tape, plan, on_host
        self._steps: list[Step] = []
        self._own: dict[Array, Array] = {}  # What each original step now makes.
        self._copies: dict[Array, Array] = {}
        self._passed: dict[Array, Array] = {}  # From an array to the same, after a barrier.
        self._made: dict[Array, int] = {}  # These two count costly steps.
        self._used: dict[Array, int] = {}
        self._now = 0
        self._clocks: list[Array] = []
        self._barrier = Step(None, BARRIER, [])
        self._tied: dict[Array, Array] = {}
        self._group: list[Step] = []  # The steps since that barrier.
        self._unread: set[Array] = set()

    def write(self) -> Replay:
        tape, originals, lap = self._tape, {}, 0
        for step in tape.listing.steps:
            if tape.lap[step] != lap:
                lap, self._copies = tape.lap[step], {}
            if step not in tape.tails and step.outputs and tape.free.issuperset(step.outputs):
                made = self._add(step, [self._own.get(a, a) for a in step.inputs])
            else:
                self._recompute(step)
                made = self._add(step, self._inputs(step, step))
            originals[made] = step
            self._own.update(zip(step.outputs, made.outputs, strict=True))
        self._end_group()
        results = [self._own.get(array, array) for array in tape.listing.results]
        return Replay(Listing(self._steps, results), originals)

    def _recompute(self, reader: Step) -> None:
        """Make what `reader` lacks. The anchors come first, as the rest would have to wait."""
        if lacking := self._lacking(reader.inputs, reader):
            costly = [a for a in lacking if a.maker and a.maker.kind == COSTLY]
            anchors = costly + [array for array in lacking if array in self._plan.dropped]
            for wanted in (anchors, reader.inputs):
                self._copy(self._lacking(wanted, reader), reader)

    def _lacking(self, arrays: Iterable[Array], reader: Step) -> list[Array]:
        def lacking(among: Iterable[Array]) -> list[Array]:
            return [array for array in among if self._lacks(array, reader)]

        return walk(lacking(arrays), lambda array: lacking(_sources(array)))

    def _lacks(self, array: Array, reader: Step) -> bool:
        if not self._is_planned(array, reader) or array in self._plan.kept:
            return False
        if array in self._tape.fixed or array not in self._tape.forward:
            return False
        if array in self._copies:
            return not (array in self._plan.dropped or self._is_recent(self._copies[array]))
        return not self._is_recent(self._own[array])

    def _is_planned(self, array: Array, reader: Step) -> bool:
        tape = self._tape
        is_late = tape.is_late(array, reader) and array not in tape.free
        return is_late and tape.made_at(array) < self._plan.end

    def _is_recent(self, array: Array) -> bool:
        return self._now - self._used.get(array, self._made[array]) <= _SOON

    def _copy(self, arrays: list[Array], reader: Step) -> None:
        for step in self._makers(arrays):
            made = self._add(step, self._inputs(step, reader))
            for array, copy in zip(step.outputs, made.outputs, strict=True):
                if array not in self._plan.kept and array not in self._tape.fixed:
                    self._copies[array] = copy

    def _inputs(self, step: Step, reader: Step) -> list[Array]:
        """For `step`, which is `reader` or is copied for it."""
        tape = self._tape
        if step is reader and step in tape.tails and tape.forward.isdisjoint(step.inputs):
            return [self._latest(self._own.get(array, array)) for array in step.inputs]
        found = {}
        for array in dict.fromkeys(step.inputs):
            if array not in tape.free:
                made = self._copies.get(array) or self._own.get(array, array)
                self._used[made] = self._now
                is_old = array.maker is None or self._is_planned(array, reader)
                is_tied = is_old if array.size >= tape.small else self._spreads(step, array)
                found[array] = self._tie(made) if is_tied else self._latest(made)
            elif _is_blank(array) and step.kind not in (COSTLY, UPDATE):
                found[array] = self._own[array]
            else:
                found[array] = self._free_copy(array)
        return [found[array] for array in step.inputs]

    def _spreads(self, step: Step, array: Array) -> bool:
        """Whether `step` makes a large array from small ones. XLA is to know a loop's counter."""
        small = self._tape.small
        is_seed = all(each.size < small for each in step.inputs)
        is_counter = step.kind == COSTLY and not array.value.shape
        return is_seed and not is_counter and any(each.size >= small for each in step.outputs)

    def _free_copy(self, array: Array) -> Array:
        """Free arrays are made where they are read, on both sides of the turn."""
        tape = self._tape

        def is_stale(each: Array) -> bool:
            copy = self._copies.get(each)
            return each in tape.free and not (copy and self._is_recent(copy))

        def sources(each: Array) -> list[Array]:
            return [a for a in _sources(each) if is_stale(a) and not _is_blank(a)]

        for step in self._makers(walk([array], sources) if is_stale(array) else []):
            inputs = []
            for each in step.inputs:
                if each in tape.free:
                    inputs.append((self._own if _is_blank(each) else self._copies)[each])
                elif each.size >= tape.small or self._spreads(step, each):
                    inputs.append(self._tie(self._own.get(each, each)))
                else:
                    inputs.append(self._latest(self._own.get(each, each)))
            self._copies.update(zip(step.outputs, self._add(step, inputs).outputs, strict=True))
        self._used[self._copies[array]] = self._now
        return self._copies[array]

    def _makers(self, arrays: list[Array]) -> list[Step]:
        makers = {array.maker for array in arrays if array.maker}
        return sorted(makers, key=self._tape.position.__getitem__)

    def _latest(self, array: Array) -> Array:
        self._unread.discard(array)
        return self._passed.get(array, array)

    def _tie(self, array: Array) -> Array:
        """`array`, as it comes out of the barrier after the last costly step."""
        if array in self._tied:
            return self._tied[array]
        maker = array.maker
        if not self._clocks or array.value in self._on_host or not array.value.dtype:
            return self._latest(array)
        if maker is not None and is_table(maker):
            return array
        source = self._latest(array)
        if self._made.get(array) == self._now:  # It comes after that barrier.
            if maker is None or maker.inputs:
                return array
            self._steps.append(early := Step(maker.node, maker.kind, []))
            early.outputs.append(source := Array(array.value, array.size, early))
        for clock in () if self._tied else self._clocks:
            self._passed[clock] = self._pass(clock, self._passed.get(clock, clock))
        return self._tied.get(array) or self._pass(array, source)

    def _pass(self, array: Array, source: Array) -> Array:
        barrier = self._barrier
        barrier.inputs.append(source)
        barrier.outputs.append(Array(array.value, array.size, barrier))
        self._tied[array] = barrier.outputs[-1]
        return barrier.outputs[-1]

    def _add(self, like: Step, inputs: list[Array]) -> Step:
        step = Step(like.node, like.kind, inputs, [], like.scratch, like.copied)
        step.outputs = [Array(array.value, array.size, step) for array in like.outputs]
        self._made.update(dict.fromkeys(step.outputs, self._now))
        self._group.append(step)
        if clock := self._clock_of(step):
            self._end_group()
            # A weight's gradient waits one step more, until that weight has been read for the
            # last time. Its update can then be written over it.
            self._clocks = [*(a for a in self._clocks[-1:] if a in self._unread), clock]
            self._unread.add(clock)
            self._now += 1
        return step

    def _clock_of(self, step: Step) -> Array | None:
        """The result for which later steps wait. They do not wait for a collective."""
        if step.kind != COSTLY or step.node is None or step.node.role in COLLECTIVES:
            return None
        if max((a.size for a in (*step.inputs, *step.outputs)), default=0) < self._tape.small:
            return None
        made = [
            array
            for array in step.outputs
            if array.value.dtype and array.value.users and array.value not in self._on_host
            if not array.value.producer.is_invariant
        ]
        return max(made, key=lambda array: array.size, default=None)

    def _end_group(self) -> None:
        self._steps += [self._barrier] * bool(self._tied) + self._group
        self._barrier, self._tied, self._group = Step(None, BARRIER, []), {}, []


def _sources(array: Array) -> list[Array]:
    return array.maker.inputs if array.maker else []


def _is_blank(array: Array) -> bool:
    """Whether it is one number, repeated. XLA stores that only for a loop or the like to fill."""
    return array.maker is not None and not any(each.value.shape for each in array.maker.inputs)
