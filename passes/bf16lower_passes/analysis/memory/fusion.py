"""Which results XLA stores, and which it computes inside the kernels that read them."""

from collections import Counter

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
)
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.targets import Hardware, has_early_cpu_backend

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
