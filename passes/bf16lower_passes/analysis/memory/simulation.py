"""Follow XLA through a block: in which order it runs the kernels, and what is alive."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

from bf16lower_passes.analysis.memory.fusion import Kernels, fuse
from bf16lower_passes.analysis.memory.steps import (
    BARRIER,
    COSTLY,
    SUM,
    UPDATE,
    VIEW,
    Array,
    Listing,
    ScheduledOp,
    is_table,
)
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.targets import Hardware

_MOVES_ELEMENTS = (Role.LAYOUT, Role.EXTRACT, Role.ASSEMBLE)


@dataclass(slots=True)
class Buffer:
    """The memory of a temporary array, from one kernel to another."""

    array: Array
    first: int
    last: int


@dataclass(frozen=True)
class Timeline:
    """The temporary memory of one run of a block. Its results do not count."""

    kernels: list[ScheduledOp]
    live: list[int]  # Bytes, while each kernel runs.
    buffers: list[Buffer]

    @property
    def peak(self) -> int:
        return max(self.live, default=0)

    def alive_at(self, time: int) -> list[Array]:
        return [each.array for each in self.buffers if each.first <= time <= each.last]


def simulate(listing: Listing, hardware: Hardware) -> Timeline:
    reads = fuse(listing, hardware)
    kernels = _breadth_first(reads) if hardware.runs_breadth_first else _frugal(reads)
    return _allocate(kernels, reads, listing.results)


def _breadth_first(reads: Kernels) -> list[ScheduledOp]:
    """XLA's order on a CPU: each kernel runs as soon as it can."""
    depth: dict[ScheduledOp | None, int] = {None: 0}
    for step, arrays in reads.items():
        depth[step] = max((depth[array.maker] for array in arrays), default=0) + 1
    return sorted(reads, key=depth.__getitem__)


def _frugal(reads: Kernels) -> list[ScheduledOp]:
    """An accelerator's: the matmuls in order, what precedes them late and what follows early."""
    places = {step: float(number) for number, step in enumerate(reads)}
    needed_at: dict[ScheduledOp | None, float] = {}
    for step in reversed(reads):
        if step.kind == COSTLY or step in needed_at:
            if step.kind != COSTLY and sum(a.size for a in reads[step] if a.maker) < _written(step):
                places[step] = needed_at[step]
            for array in reads[step]:
                needed_at[array.maker] = min(needed_at.get(array.maker, len(reads)), places[step])
    for step, arrays in reads.items():
        if step.kind != COSTLY and step not in needed_at:
            places[step] = max((places[a.maker] for a in arrays if a.maker), default=0)
    return sorted(reads, key=places.__getitem__)


def _written(step: ScheduledOp) -> int:
    return sum(array.size for array in step.outputs)


def _allocate(kernels: list[ScheduledOp], reads: Kernels, results: list[Array]) -> Timeline:
    home: dict[Array, Array] = {}  # The array in whose memory another lives.
    ends: dict[Array, int] = defaultdict(int)
    for time, step in enumerate(kernels):
        for array in reads[step]:
            ends[home.get(array, array)] = time
        for output, source in _aliases(step):
            home[output] = home.get(source, source)
    returned = {home.get(array, array) for array in results}
    buffers: dict[Array, Buffer] = {}
    for time, step in enumerate(kernels):
        dying = [a for a in {home.get(a, a): 0 for a in reads[step]} if a in buffers]
        dying = [array for array in dying if buffers[array].last == time]
        for output in step.outputs:
            if output in home or is_table(step):
                continue
            if _may_overwrite(step) and (same := [a for a in dying if a.size == output.size]):
                buffers[same[0]].last -= 1
                dying.remove(same[0])
            if output not in returned:
                buffers[output] = Buffer(output, time, max(ends[output], time))
    changes = [0] * (len(kernels) + 1)
    for buffer in buffers.values():
        changes[buffer.first] += buffer.array.size
        changes[buffer.last + 1] -= buffer.array.size
    held = itertools.accumulate(changes)
    live = [size + step.scratch for size, step in zip(held, kernels, strict=False)]
    return Timeline(kernels, live, list(buffers.values()))


def _aliases(step: ScheduledOp) -> list[tuple[Array, Array]]:
    if step.kind in (BARRIER, VIEW):
        return list(zip(step.outputs, step.inputs, strict=False))
    if step.node and step.node.name == "while":
        pairs = zip(step.outputs, step.inputs, strict=False)
        return [(new, old) for new, old in pairs if new.value.producer.is_invariant]
    return []


def _may_overwrite(step: ScheduledOp) -> bool:
    """Whether it can write a result over an input of that size which nothing reads later."""
    if step.node is None:
        return False
    if step.kind == COSTLY:
        return step.node.name == "while"
    return step.kind == UPDATE or (step.kind != SUM and step.node.role not in _MOVES_ELEMENTS)
