"""Write out a block under a plan, with copies of what is not saved just where it is read."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from bf16lower_passes.analysis.memory.steps import (
    BARRIER,
    COSTLY,
    UPDATE,
    Array,
    Listing,
    ScheduledOp,
    is_table,
)
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import COLLECTIVES, Role
from bf16lower_passes.ir.shardings import MANUAL
from bf16lower_passes.ir.walks import walk
from bf16lower_passes.transforms.memory.tape import Tape


@dataclass(frozen=True)
class Plan:
    """What is saved of the arrays that are made before step `end`. The others stay as they are."""

    end: int = 0
    kept: frozenset[Array] = frozenset()
    dropped: frozenset[Array] = frozenset()  # Anchors that are computed again, once.


@dataclass
class Replay:
    """A block's steps in the order that a plan gives them, with the recomputed ones."""

    listing: Listing
    originals: dict[ScheduledOp, ScheduledOp] = field(
        default_factory=dict
    )  # Of the steps that are no copies.


def replay(tape: Tape, plan: Plan, on_host: set[Value]) -> Replay:
    return _Writer(tape, plan, on_host).write()


class _Writer:
    def __init__(self, tape: Tape, plan: Plan, on_host: set[Value]) -> None:
        self._tape, self._plan, self._out = tape, plan, BarrierScheduler(tape.small, on_host)
        self._own: dict[Array, Array] = {}  # What each original step now makes.
        self._copies: dict[Array, Array] = {}

    def write(self) -> Replay:
        tape, originals, lap = self._tape, {}, 0
        for step in tape.listing.steps:
            if tape.lap[step] != lap:
                lap, self._copies = tape.lap[step], {}
            if step not in tape.tails and step.outputs and tape.free.issuperset(step.outputs):
                made = self._out.add(step, [self._own.get(a, a) for a in step.inputs])
            else:
                self._recompute(step)
                made = self._out.add(step, self._inputs(step, step))
            originals[made] = step
            self._own.update(zip(step.outputs, made.outputs, strict=True))
        results = [self._own.get(array, array) for array in tape.listing.results]
        return Replay(self._out.finish(results), originals)

    def _recompute(self, reader: ScheduledOp) -> None:
        """Make what `reader` lacks. The anchors come first, as the rest would have to wait."""
        if lacking := self._lacking(reader.inputs, reader):
            costly = [a for a in lacking if a.maker and a.maker.kind == COSTLY]
            anchors = costly + [array for array in lacking if array in self._plan.dropped]
            for wanted in (anchors, reader.inputs):
                self._copy(self._lacking(wanted, reader), reader)

    def _lacking(self, arrays: Iterable[Array], reader: ScheduledOp) -> list[Array]:
        def lacking(among: Iterable[Array]) -> list[Array]:
            return [array for array in among if self._lacks(array, reader)]

        return walk(lacking(arrays), lambda array: lacking(_sources(array)))

    def _lacks(self, array: Array, reader: ScheduledOp) -> bool:
        if not self._is_planned(array, reader) or array in self._plan.kept:
            return False
        if array in self._tape.fixed or array not in self._tape.forward:
            return False
        if array in self._copies:
            return not (array in self._plan.dropped or self._out.is_recent(self._copies[array]))
        return not self._out.is_recent(self._own[array])

    def _is_planned(self, array: Array, reader: ScheduledOp) -> bool:
        tape = self._tape
        is_late = tape.is_late(array, reader) and array not in tape.free
        return is_late and tape.made_at(array) < self._plan.end

    def _copy(self, arrays: list[Array], reader: ScheduledOp) -> None:
        for step in self._makers(arrays):
            made = self._out.add(step, self._inputs(step, reader))
            for array, copy in zip(step.outputs, made.outputs, strict=True):
                if array not in self._plan.kept and array not in self._tape.fixed:
                    self._copies[array] = copy

    def _inputs(self, step: ScheduledOp, reader: ScheduledOp) -> list[Array]:
        """For `step`, which is `reader` or is copied for it."""
        tape = self._tape
        if step is reader and step in tape.tails and tape.forward.isdisjoint(step.inputs):
            return [self._out.latest(self._own.get(array, array)) for array in step.inputs]
        found = {}
        for array in dict.fromkeys(step.inputs):
            if array not in tape.free:
                made = self._copies.get(array) or self._own.get(array, array)
                self._out.use(made)
                is_old = array.maker is None or self._is_planned(array, reader)
                is_old = is_old or self._is_running_sum(array)
                is_tied = is_old if array.size >= tape.small else self._spreads(step, array)
                is_tied = is_tied and not _is_between_shard_maps(array, step)
                found[array] = self._out.tie(made) if is_tied else self._out.latest(made)
            elif array in tape.blank and step.kind not in (COSTLY, UPDATE):
                found[array] = self._own[array]
            else:
                found[array] = self._free_copy(array)
        return [found[array] for array in step.inputs]

    def _is_running_sum(self, array: Array) -> bool:
        """Like a residual's cotangent. XLA would add it up for each reader, and hold its terms."""
        is_sum = array in self._tape.anchors and array.value.producer.name == "add"
        is_backward = is_sum and array not in self._tape.forward
        return is_backward and not self._out.is_new(self._own[array])

    def _spreads(self, step: ScheduledOp, array: Array) -> bool:
        """Whether `step` makes a large array from small ones. Then `array` goes behind a barrier,
        unless it is a loop's counter, which XLA must see."""
        small = self._tape.small
        is_seed = all(each.size < small for each in step.inputs)
        is_counter = step.kind == COSTLY and not array.value.shape
        return is_seed and not is_counter and any(each.size >= small for each in step.outputs)

    def _free_copy(self, array: Array) -> Array:
        """Free arrays are made where they are read, on both sides of the turn."""
        tape = self._tape

        def is_stale(each: Array) -> bool:
            copy = self._copies.get(each)
            return each in tape.free and not (copy and self._out.is_recent(copy))

        def sources(each: Array) -> list[Array]:
            return [a for a in _sources(each) if is_stale(a) and a not in tape.blank]

        for step in self._makers(walk([array], sources) if is_stale(array) else []):
            inputs = []
            for each in step.inputs:
                if each in tape.free:
                    inputs.append((self._own if each in tape.blank else self._copies)[each])
                elif each.size >= tape.small or self._spreads(step, each):
                    inputs.append(self._out.tie(self._own.get(each, each)))
                else:
                    inputs.append(self._out.latest(self._own.get(each, each)))
            self._copies.update(zip(step.outputs, self._out.add(step, inputs).outputs, strict=True))
        self._out.use(self._copies[array])
        return self._copies[array]

    def _makers(self, arrays: list[Array]) -> list[ScheduledOp]:
        makers = {array.maker for array in arrays if array.maker}
        return sorted(makers, key=self._tape.position.__getitem__)


def _is_between_shard_maps(array: Array, reader: ScheduledOp) -> bool:
    """XLA fuses from one into the other, and a barrier would make it store the array."""
    return all(step and step.node and step.node.name == MANUAL for step in (array.maker, reader))


def _sources(array: Array) -> list[Array]:
    return array.maker.inputs if array.maker else []


# Hold steps back, so that XLA runs them in the order of a plan.
#
# It would merge a copy with its original, or run it at once. So after each costly step comes a
# barrier, which ties what the next steps read from earlier to that step's result, the *clock*.

_SOON = 1  # An array is recent if at most this many costly steps have run since its last use.


class BarrierScheduler:
    """Collects the steps of a plan. An array is named as it was made, before any barrier."""

    def __init__(self, small: float, on_host: set[Value]) -> None:
        self._small, self._on_host = small, on_host
        self._steps: list[ScheduledOp] = []
        self._now = 0  # This and the next two count costly steps.
        self._made: dict[Array, int] = {}
        self._used: dict[Array, int] = {}
        self._passed: dict[Array, Array] = {}  # Each clock, as it came out of its barrier.
        self._barrier = ScheduledOp(None, BARRIER, [])
        self._clock: Array | None = None
        self._tied: dict[Array, Array] = {}
        self._group: dict[ScheduledOp, None] = {}  # The steps after that barrier.

    def is_recent(self, array: Array) -> bool:
        return self._now - self._used.get(array, self._made[array]) <= _SOON

    def is_new(self, array: Array) -> bool:
        return self._made[array] == self._now

    def use(self, array: Array) -> None:
        self._used[array] = self._now

    def latest(self, array: Array) -> Array:
        """XLA drops a clock from its barrier, unless it is read from there."""
        return self._passed.get(array, array)

    def tie(self, array: Array) -> Array:
        """`array`, as it comes out of the barrier after the last costly step."""
        is_movable = array.value.dtype and array.value not in self._on_host
        if array.maker and is_table(array.maker):
            is_movable = False
        if self._clock in (None, array) or not is_movable:
            return self.latest(array)
        if array not in self._tied:
            if not self._bring_forward(array):
                return array
            self._tied[array] = self._pass(self.latest(array))
        return self._tied[array]

    def add(self, like: ScheduledOp, inputs: list[Array]) -> ScheduledOp:
        step = ScheduledOp(like.node, like.kind, inputs, [], like.scratch, like.copied)
        step.outputs = [Array(array.value, array.size, step) for array in like.outputs]
        self._made.update(dict.fromkeys(step.outputs, self._now))
        self._group[step] = None
        if clock := self._clock_of(step):
            self._start_group(clock)
            self._now += 1
        return step

    def finish(self, results: list[Array]) -> Listing:
        self._start_group(None)
        return Listing(self._steps, list(map(self.latest, results)))

    def _bring_forward(self, array: Array) -> bool:
        """Move what makes `array` in front of the barrier, unless it waits for that anyway."""

        def makers(arrays: list[Array]) -> list[ScheduledOp]:
            return [each.maker for each in arrays if each.maker and each.maker in self._group]

        moved = set(walk(makers([array]), lambda step: makers(step.inputs)))
        if any(each.maker is self._barrier for step in moved for each in step.inputs):
            return False
        for step in [step for step in self._group if step in moved] if moved else ():
            self._steps.append(step)
            del self._group[step]
        return True

    def _pass(self, array: Array) -> Array:
        barrier = self._barrier
        barrier.inputs.append(array)
        barrier.outputs.append(Array(array.value, array.size, barrier))
        return barrier.outputs[-1]

    def _clock_of(self, step: ScheduledOp) -> Array | None:
        """The result for which later steps wait. They do not wait for a collective."""
        if step.kind != COSTLY or step.node is None or _only_sends(step.node):
            return None
        if max((array.size for array in (*step.inputs, *step.outputs)), default=0) < self._small:
            return None
        made = [
            array
            for array in step.outputs
            if array.value.dtype and array.value.users and array.value not in self._on_host
            if not (step.node.name == "while" and array.value.producer.is_invariant)
        ]
        if step.node.name == MANUAL:
            # Its later results are saved ones, which XLA may not store. One with no other is a
            # part of a sum between devices.
            made = made[:1] if len(step.outputs) > 1 else []
        return max(made, key=lambda array: array.size, default=None)

    def _start_group(self, clock: Array | None) -> None:
        if self._tied:
            self._steps.append(self._barrier)
        elif self._clock:  # A barrier that ties nothing is left out.
            passed = self._passed.pop(self._clock)
            for step in self._group:
                step.inputs = [self._clock if each is passed else each for each in step.inputs]
        self._steps += self._group
        self._barrier, self._tied, self._group = ScheduledOp(None, BARRIER, []), {}, {}
        self._clock = clock
        if clock:
            self._passed[clock] = self._pass(clock)


def _only_sends(node: Node) -> bool:
    """Whether it is a collective, or a `shard_map` round some, with no matmul."""
    roles, inner = {node.role}, node.regions[0].terminator if node.name == MANUAL else None
    while inner is not None:
        roles.add(inner.role)
        inner = inner.previous
    return Role.CONTRACTION not in roles and not COLLECTIVES.isdisjoint(roles)
