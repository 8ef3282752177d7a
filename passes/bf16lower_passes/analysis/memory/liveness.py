"""An estimate of the memory that one call takes, as `memory_analysis()` would count it."""

from __future__ import annotations

from collections import defaultdict

from bf16lower_passes.analysis.memory import steps
from bf16lower_passes.analysis.memory.simulation import Timeline, simulate
from bf16lower_passes.analysis.memory.sizes import Sizes
from bf16lower_passes.analysis.memory.steps import Array, Listing, ScheduledOp
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.budgets import Budget
from bf16lower_passes.decisions import Source
from bf16lower_passes.footprint import Footprint, Held
from bf16lower_passes.ir import locations
from bf16lower_passes.ir.nodes import Block, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.targets import HARDWARE, Target


class Liveness:
    """Of the program's first entry point. It holds until the program is edited.

    Attributes:
        arguments: the bytes of the arguments, and of the results that do not take their place.
        temporaries: the most bytes of anything else that are alive at once.
    """

    def __init__(self, program: Program, target: Target) -> None:
        self._program, self._hardware = program, HARDWARE[target]
        self._sizes = program.analysis(Sizes)
        self._listings: dict[Block, Listing] = {}
        self._timelines: dict[Block, Timeline] = {}
        self.body = program.entries[0].body
        self.arguments = self._argument_bytes()
        self.temporaries = self.timeline(self.body).peak

    def size_of(self, value: Value) -> int:
        return self._sizes.of(value)

    def listing(self, block: Block) -> Listing:
        if block not in self._listings:
            self._listings[block] = self._list(block)
        return self._listings[block]

    def timeline(self, block: Block) -> Timeline:
        if block not in self._timelines:
            self._timelines[block] = self.simulate(self.listing(block))
        return self._timelines[block]

    def simulate(self, listing: Listing) -> Timeline:
        return simulate(listing, self._hardware)

    def alive_at_peak(self) -> list[Array]:
        """The temporaries, with those of the loop or branch that is running then."""
        found: list[Array] = []
        blocks = [self.body]
        for block in blocks:
            timeline = self.timeline(block)
            if timeline.peak:
                time = timeline.live.index(timeline.peak)
                found += timeline.alive_at(time)
                node = timeline.kernels[time].node
                if node and (bodies := steps.bodies_of(node)):
                    blocks.append(max(bodies, key=lambda body: self.timeline(body).peak))
        return found

    def _list(self, block: Block) -> Listing:
        program, size_of = self._program, self._sizes.of
        arrays: dict[Value, Array] = {}

        def array_of(value: Value) -> Array:
            if value not in arrays:
                arrays[value] = Array(value, size_of(value))
            return arrays[value]

        listed = []
        *ops, terminator = program.ops_of(block)
        for node in ops:
            read, bodies = steps.read_by(program, node), steps.bodies_of(node)
            step = ScheduledOp(node, steps.kind_of(node), list(map(array_of, read)))
            step.scratch = max((self.timeline(body).peak for body in bodies), default=0)
            if node.role is Role.CONTRACTION and not self._hardware.is_accelerator:
                step.copied = steps.copied_operands(node, step.inputs, self._hardware)
            for value in steps.results_of(program, node):
                arrays[value] = Array(value, size_of(value), step)
                step.outputs.append(arrays[value])
            listed.append(step)
        return Listing(listed, list(map(array_of, steps.operands_of(program, terminator))))

    def _argument_bytes(self) -> int:
        entry, size_of = self._program.entries[0], self._sizes.of
        given = list(map(size_of, entry.body.arguments))
        donated = sum(
            size
            for index, size in enumerate(given)
            for name in ("jax.buffer_donor", "tf.aliasing_output")
            if entry.attribute("arg_attrs", index, name) is not None
        )
        returned = sum(array.size for array in self.listing(self.body).results)
        return sum(given) + max(returned - donated, 0)


# Boil the estimates of a program, before and after the passes, down to the report's record.

_Lines = tuple[Source | None, ...]
_POINTS, _MOST_HELD, _MOST_PLACED = 120, 8, 400


def footprint(before: Liveness, after: Liveness, budget: Budget) -> Footprint:
    return Footprint(
        before.arguments,
        before.temporaries,
        after.arguments,
        after.temporaries,
        budget if isinstance(budget, int) else None,
        largest=_largest(after.alive_at_peak()),
        live_before=_curve(before),
        live=_curve(after),
    )


def _curve(liveness: Liveness) -> tuple[int, ...]:
    live = liveness.timeline(liveness.body).live
    count = min(len(live), _POINTS)
    return tuple(
        max(live[len(live) * n // count : len(live) * (n + 1) // count]) for n in range(count)
    )


def _largest(arrays: list[Array]) -> tuple[Held, ...]:
    groups: defaultdict[tuple[str, _Lines], list[Array]] = defaultdict(list)
    for array in sorted(arrays, key=lambda array: -array.size)[:_MOST_PLACED]:
        value = array.value
        spelled = f"{value.dtype}[{','.join(map(str, value.shape))}]"
        sources = locations.sources_of(value.producer.op.location)
        lines = tuple(at and Source(at.file, at.line) for at in sources)
        groups[f"shards of {spelled}" if array.size < value.bytes else spelled, lines].append(array)
    found = []
    for (spelled, lines), members in groups.items():
        makers = [array.value.producer for array in members]
        scopes = {locations.scope_of(node.op.location) for node in makers}
        scope, size = scopes.pop() if len(scopes) == 1 else "", sum(a.size for a in members)
        found.append(Held(spelled, len(members), size, makers[0].name, scope, *lines))
    return tuple(sorted(found, key=lambda held: -held.bytes)[:_MOST_HELD])
