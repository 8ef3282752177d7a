"""Follow XLA through a block: what it fuses, in which order it runs that, and what is alive."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass

from bf16lower_passes.analysis.memory.steps import (
    BARRIER,
    CHEAP,
    COSTLY,
    DEAR,
    SUM,
    UPDATE,
    VIEW,
    Array,
    Listing,
    ScheduledOp,
    blank_arrays,
    is_table,
)
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.targets import Hardware, has_early_cpu_backend

# Follow XLA through a block: in which order it runs the kernels, and what is alive.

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


# Which results XLA stores, and which it computes inside the kernels that read them.

# The steps that run as kernels, in program order, with the stored arrays that each reads.
Kernels = dict[ScheduledOp, list[Array]]

_FUSIBLE = (CHEAP, DEAR, VIEW)
_SEVERAL = ScheduledOp(None, COSTLY, [])  # Stands for several kernels that read one array.
_FEWEST_LIBRARY_BYTES = 2**14
_LIBRARY_OPS = frozenset({"broadcast_in_dim", "reshape", "exponential", "convert"})


def fuse(listing: Listing, hardware: Hardware) -> Kernels:
    needed, blank = _without_repeats(listing), blank_arrays(listing.steps)
    stored = set(listing.results)
    folds_scatters = hardware.is_accelerator or not has_early_cpu_backend()
    reader: dict[Array, ScheduledOp] = dict.fromkeys(listing.results, _SEVERAL)
    uses: Counter[Array] = Counter()
    summed: set[Array] = set()  # Read by a library's sum, which shares no op with another kernel.
    in_rows: set[Array] = set()  # A sum along rows takes in all the arithmetic before it.
    kernels: set[ScheduledOp] = set()
    for step in reversed(list(needed)):
        readers = [reader[array] for array in step.outputs if array in reader]
        if step.outputs and not readers:
            del needed[step]
            continue
        inputs, is_fused = needed[step], False
        is_summed = hardware.sums_by_library and _is_library_sum(step)
        if (
            folds_scatters
            and step.kind == UPDATE
            and _is_folded(step)
            and step.outputs[0] not in stored
        ):
            is_fused = True
        elif step.kind in _FUSIBLE and len(step.outputs) == 1 and step.outputs[0] not in stored:
            if step.outputs[0] in summed:
                is_alone = uses[step.outputs[0]] == 1
                is_summed = _is_library_op(step) and (is_alone or step.outputs[0] in in_rows)
                is_fused = (is_summed and is_alone) or _is_splat(step.outputs[0])
            else:
                is_fused = readers[0] is not _SEVERAL or _is_repeated(step, blank)
        if is_summed:
            summed.update(inputs)
            if step.outputs[0] in in_rows or (step.kind == SUM and _sums_rows(step)):
                in_rows.update(inputs)
        if not is_fused:
            kernels.add(step)
            if step.kind in (COSTLY, BARRIER, VIEW):
                stored.update(a for n, a in enumerate(inputs) if n not in step.copied)
            elif step.kind == UPDATE:
                stored.add(inputs[0])
        kernel = readers[0] if is_fused else step
        for array in set(inputs):
            uses[array] += 1
            reader[array] = kernel if reader.get(array, kernel) is kernel else _SEVERAL
    return _with_reads(needed, kernels)


def _without_repeats(listing: Listing) -> Kernels:
    """Each step with its inputs, once XLA has merged the equal broadcasts of an array."""
    first: dict[object, Array] = {}
    merged: dict[Array, Array] = {}
    steps = {}
    for step in listing.steps:
        inputs = steps[step] = [merged.get(array, array) for array in step.inputs]
        if step.node and step.node.name == "broadcast_in_dim":
            (output,) = step.outputs
            merged[output] = first.setdefault((inputs[0], output.value.shape), output)
    return steps


def _with_reads(steps: Kernels, kernels: set[ScheduledOp]) -> Kernels:
    behind: dict[Array, list[Array]] = {}
    reads: Kernels = {}
    for step, inputs in steps.items():
        sources = [behind.get(array, [array]) for array in inputs]
        for index, size in step.copied.items():
            copy = ScheduledOp(inputs[index].value.producer, SUM, [inputs[index]])
            copy.outputs.append(Array(inputs[index].value, size, copy))
            reads[copy], sources[index] = sources[index], copy.outputs
        joined = list(dict.fromkeys(array for each in sources for array in each))
        if step in kernels:
            reads[step] = joined
        else:
            behind[step.outputs[0]] = joined
    return reads


def _is_folded(update: ScheduledOp) -> bool:
    """XLA turns a scatter into zeros, which is then added to an array, into a scatter into that."""
    node, users = update.node, update.outputs[0].value.users
    is_sum = node is not None and node.role is Role.SCATTER_ADD and _is_splat(update.inputs[0])
    return is_sum and len(users) == 1 and users[0].name == "add"


def _is_library_sum(step: ScheduledOp) -> bool:
    is_reduce = step.node is not None and step.node.name == "reduce" and len(step.outputs) == 1
    terms = step.inputs[0] if is_reduce else None
    return bool(terms and terms.value.dtype == "f32" and terms.size >= _FEWEST_LIBRARY_BYTES)


def _sums_rows(step: ScheduledOp) -> bool:
    axes = step.node.attribute("dimensions") if step.node else ()
    return list(axes) == [len(step.inputs[0].value.shape) - 1]


def _is_library_op(step: ScheduledOp) -> bool:
    assert step.node is not None
    return step.node.role is Role.ARITHMETIC or step.node.name in _LIBRARY_OPS


def _is_repeated(step: ScheduledOp, blank: set[Array]) -> bool:
    """XLA repeats a cheap op in each reader, unless they would then read two arrays for one."""
    elements = step.outputs[0].value.size
    large = [a for a in set(step.inputs) - blank if a.value.size >= elements and not _is_spread(a)]
    return step.kind != DEAR and len(large) <= 1


def _is_spread(array: Array) -> bool:
    node = array.maker and array.maker.node
    return bool(node and (not node.inputs or node.name == "broadcast_in_dim"))


def _is_splat(array: Array) -> bool:
    """Whether it is one number, repeated."""
    return _is_spread(array) and not any(each.shape for each in array.value.producer.inputs)
