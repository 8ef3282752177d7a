"""Hold steps back, so that XLA runs them in the order of a plan.

It would merge a copy with its original, or run it at once. So after each costly step comes a
barrier, which ties what the next steps read from earlier to that step's result, the *clock*.
"""

from bf16lower_passes.analysis.memory.steps import BARRIER, COSTLY, Array, Listing, Step, is_table
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import COLLECTIVES, Role
from bf16lower_passes.ir.shardings import MANUAL
from bf16lower_passes.ir.walks import walk

_SOON = 1  # An array is recent if at most this many costly steps have run since its last use.


class Pacer:
    """Collects the steps of a plan. An array is named as it was made, before any barrier."""

    def __init__(self, small: float, on_host: set[Value]) -> None:
        self._small, self._on_host = small, on_host
        self._steps: list[Step] = []
        self._now = 0  # This and the next two count costly steps.
        self._made: dict[Array, int] = {}
        self._used: dict[Array, int] = {}
        self._passed: dict[Array, Array] = {}  # Each clock, as it came out of its barrier.
        self._barrier = Step(None, BARRIER, [])
        self._clock: Array | None = None
        self._tied: dict[Array, Array] = {}
        self._group: dict[Step, None] = {}  # The steps after that barrier.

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

    def add(self, like: Step, inputs: list[Array]) -> Step:
        step = Step(like.node, like.kind, inputs, [], like.scratch, like.copied)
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

        def makers(arrays: list[Array]) -> list[Step]:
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

    def _clock_of(self, step: Step) -> Array | None:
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
        self._barrier, self._tied, self._group = Step(None, BARRIER, []), {}, {}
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
