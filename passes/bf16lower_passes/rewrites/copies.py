"""Run ops a second time, with their regions: which may be, and how to copy one."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from bf16lower_passes.analysis.memory.steps import (
    COSTLY,
    bodies_of,
    captured_by,
    kind_of,
    nested_in,
    operands_of,
    read_by,
    results_of,
)
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import RECOMPUTED, Reason
from bf16lower_passes.ir.contraction import is_convolution_call, is_native_call
from bf16lower_passes.ir.nodes import METADATA, Block, Mark, Node, Place, Value
from bf16lower_passes.ir.op_table import Role

# Draws that may depend on how their copy is sharded, and the halves of one collective.
_ONLY_ONCE = frozenset({"rng", "rng_bit_generator", "async_start", "async_done"})


def is_repeatable(program: Program, node: Node) -> bool:
    """Whether a copy gives the same results, and does nothing else."""
    inner = nested_in(program, node) if bodies_of(node) else ()
    return all(not each.has_effect and _is_pure(program, each) for each in (node, *inner))


def _is_pure(program: Program, node: Node) -> bool:
    if node.name == "func.call":  # A function that is not indexed is one of our kernels.
        return node.attribute("callee").value not in program.functions
    if node.name == "composite":  # Only the maths that JAX itself writes so.
        return bool(node.attribute("name").value.startswith("chlo."))
    if node.name == "custom_call":  # One that we do not know may be a callback.
        is_known = node.role is not Role.OTHER or is_convolution_call(node) or is_native_call(node)
        is_placed = node.role is Role.LAYOUT and node.attribute(METADATA) is not None
        return is_known and not is_placed
    return node.name not in _ONLY_ONCE and all(value.dtype for value in node.outputs)


def copy_op(
    program: Program, place: Place, node: Node, replacements: Mapping[Value, Value]
) -> list[Value]:
    """Insert a copy that reads the `replacements` of what `node` reads. Returns its results."""
    inputs = [replacements.get(value, value) for value in operands_of(program, node)]
    copy = program.clone(place, node, inputs, [result.type for result in node.op.results])
    if node.regions:
        captured = captured_by(program, node)
        rewire(program, copy, ((v, replacements[v]) for v in captured if v in replacements))
    for twins in zip(
        (copy, *nested_in(program, copy)), (node, *nested_in(program, node)), strict=True
    ):
        program.inherit_id(*twins)
    return list(results_of(program, copy))


def rewire(program: Program, node: Node, pairs: Iterable[tuple[Value, Value]]) -> None:
    """Make `node` and the ops in its regions read the second of each pair in place of the first."""
    replacements = {old: new for old, new in pairs if old is not new}
    holders = [node, *nested_in(program, node)] if replacements else []
    inside = set(holders)
    for holder in holders:
        for reader in (holder, *holder.links):
            for index, value in enumerate(reader.inputs):
                if value in replacements and reader.wire(index)[0] in inside:
                    program.set_input(reader, index, replacements[value])


def copy_ops(
    program: Program, place: Place, ops: Iterable[Node], copies: dict[Value, Value]
) -> None:
    """Copy `ops` in order. `copies` says what stands for each value, and gains their results."""
    for node in ops:
        copies.update(
            zip(results_of(program, node), copy_op(program, place, node, copies), strict=True)
        )


def ops_behind(
    program: Program, block: Block, values: Iterable[Value], given: Collection[Value] = ()
) -> tuple[list[Node], list[Value]]:
    """The ops of `block` that compute `values`, and what they start from: that is `given`, or no
    op's result there."""
    wanted, ops = dict.fromkeys(values), []
    for node in reversed(program.ops_of(block)):
        if made := [v for v in results_of(program, node) if v in wanted and v not in given]:
            ops.append(node)
            wanted.update(dict.fromkeys(read_by(program, node)))
            for value in made:
                del wanted[value]
    return ops[::-1], list(wanted)


def repeat_ops(
    program: Program, place: Place, ops: Sequence[Node], copies: dict[Value, Value]
) -> None:
    """`copy_ops`, where the originals stay."""
    copy_ops(program, place, ops, copies)
    for node in ops:
        if kind_of(node) == COSTLY:
            program.mark(copies[results_of(program, node)[0]].producer, Mark.REPEATED)


def has_repeats(program: Program, block: Block) -> bool:
    """Whether some of its work is being done for the second time already."""
    ops = (node for each in block.enclosing() for node in program.ops_of(each))
    return any(node.has(Mark.REPEATED) for node in ops if kind_of(node) == COSTLY)


def record_recomputed(program: Program, node: Node, flops: float) -> None:
    if flops:
        reason = Reason(RECOMPUTED, "it runs again in the backward pass, to fit the memory budget")
        program.record("rewritten", node, reason, flops=round(flops))
