"""Write out a block under a plan, with copies of what is not saved just where it is read."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from bf16lower_passes.analysis.memory.steps import (
    COSTLY,
    UPDATE,
    Array,
    Listing,
    Step,
)
from bf16lower_passes.ir.nodes import Value
from bf16lower_passes.ir.shardings import MANUAL
from bf16lower_passes.ir.walks import walk
from bf16lower_passes.transforms.fit_memory.pacing import Pacer
from bf16lower_passes.transforms.fit_memory.tape import Tape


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
    originals: dict[Step, Step] = field(default_factory=dict)  # Of the steps that are no copies.


def replay(tape: Tape, plan: Plan, on_host: set[Value]) -> Replay:
    return _Writer(tape, plan, on_host).write()


class _Writer:
    def __init__(self, tape: Tape, plan: Plan, on_host: set[Value]) -> None:
        self._tape, self._plan, self._out = tape, plan, Pacer(tape.small, on_host)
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
            return not (array in self._plan.dropped or self._out.is_recent(self._copies[array]))
        return not self._out.is_recent(self._own[array])

    def _is_planned(self, array: Array, reader: Step) -> bool:
        tape = self._tape
        is_late = tape.is_late(array, reader) and array not in tape.free
        return is_late and tape.made_at(array) < self._plan.end

    def _copy(self, arrays: list[Array], reader: Step) -> None:
        for step in self._makers(arrays):
            made = self._out.add(step, self._inputs(step, reader))
            for array, copy in zip(step.outputs, made.outputs, strict=True):
                if array not in self._plan.kept and array not in self._tape.fixed:
                    self._copies[array] = copy

    def _inputs(self, step: Step, reader: Step) -> list[Array]:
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

    def _makers(self, arrays: list[Array]) -> list[Step]:
        makers = {array.maker for array in arrays if array.maker}
        return sorted(makers, key=self._tape.position.__getitem__)


def _is_between_shard_maps(array: Array, reader: Step) -> bool:
    """XLA fuses from one into the other, and a barrier would make it store the array."""
    return all(step and step.node and step.node.name == MANUAL for step in (array.maker, reader))


def _sources(array: Array) -> list[Array]:
    return array.maker.inputs if array.maker else []
