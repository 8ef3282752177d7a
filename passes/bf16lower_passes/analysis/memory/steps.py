"""A block as a flat list of steps on arrays, which a plan can rearrange without editing the IR."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Block, Node, Value
from bf16lower_passes.ir.op_table import BITWISE, BRANCHES, ELEMENTWISE, ISOLATED, Role
from bf16lower_passes.ir.semantics import splat_value
from bf16lower_passes.targets import Hardware, has_early_cpu_backend

# What XLA does with an op.
CHEAP = "cheap"  # It is fused into its readers, and repeated for each.
DEAR = "dear"  # It is fused into a reader only if it has just one.
VIEW = "view"  # It is fused, or else gives its input's memory another shape.
SUM = "sum"  # It stores its result, and its inputs may be fused into it.
UPDATE = "update"  # The same, in its first input's memory if nothing else needs that.
BARRIER = "barrier"  # Its results are its inputs, which are stored.
COSTLY = "costly"  # A matmul, a loop or a kernel. It reads and writes stored arrays.

_WITH_BODIES = ISOLATED | BRANCHES | {"while"}
_DEAR_ROLES = frozenset({Role.FUNCTION, Role.EXPONENTIAL, Role.PERIODIC})
_CHEAP_ROLES = ELEMENTWISE | {Role.LAYOUT, Role.EXTRACT, Role.ASSEMBLE, Role.COMPARE}
_CHEAP_ROLES |= {Role.CONSTANT, Role.IOTA, Role.BUFFER}
_NOT_MAPS = frozenset({"custom_call", "fft", "collective_broadcast"})
_KINDS = {
    **dict.fromkeys([*BITWISE, "reduce_precision", "abs", "sign", "popcnt"], CHEAP),
    **dict.fromkeys(["divide", "remainder", "gather", "func.call"], DEAR),
    **dict.fromkeys(["reshape", "sdy.sharding_constraint", "bitcast_convert"], VIEW),
    **dict.fromkeys(["reduce", "reduce_window"], SUM),
    **dict.fromkeys(["dynamic_update_slice", "scatter"], UPDATE),
    "optimization_barrier": BARRIER,
}


@dataclass(eq=False, slots=True)
class Array:
    """A value, or a planned copy of one."""

    value: Value
    size: int  # In bytes, on one device.
    maker: "ScheduledOp | None" = None  # None if it comes from outside the block.


@dataclass(eq=False, slots=True)
class ScheduledOp:
    """An op, or a planned copy of one."""

    node: Node | None  # None for a barrier that a plan adds.
    kind: str
    inputs: list[Array]  # Its operands, and then what its regions read from outside.
    outputs: list[Array] = field(default_factory=list)
    scratch: int = 0  # The peak of its regions' own arrays.
    # The operands that XLA first copies to another layout or type, with each copy's bytes.
    copied: Mapping[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Listing:
    """A block's steps in program order, and what it returns."""

    steps: list[ScheduledOp]
    results: list[Array]


def kind_of(node: Node) -> str:
    if kind := _KINDS.get(node.name):
        return kind
    if node.name == "transpose" and _is_folded(node):
        return VIEW
    if node.role is Role.OTHER:
        return CHEAP if _is_unlisted_map(node) else COSTLY
    return DEAR if node.role in _DEAR_ROLES else CHEAP if node.role in _CHEAP_ROLES else COSTLY


def _is_unlisted_map(node: Node) -> bool:
    """Whether an op that the op table lacks, like `fma` or `real`, seems to be elementwise."""
    if node.regions or node.links or len(node.outputs) != 1 or node.name in _NOT_MAPS:
        return False
    return bool(node.inputs) and all(v.dtype and v.shape == node.output.shape for v in node.inputs)


def _is_folded(transpose: Node) -> bool:
    """A matmul reads its weights, and writes its result, either way round."""
    result = transpose.output
    is_read = all(u.name == "dot_general" and u.inputs[1] is result for u in result.users)
    return len(result.shape) == 2 and (
        is_read or transpose.inputs[0].producer.name == "dot_general"
    )


def needed_steps(listing: Listing) -> list[ScheduledOp]:
    """The steps that survive dead-code elimination: they lead to a result, or have none."""
    wanted, needed = set(listing.results), []
    for step in reversed(listing.steps):
        if not step.outputs or not wanted.isdisjoint(step.outputs):
            needed.append(step)
            wanted.update(step.inputs)
    return needed[::-1]


def blank_arrays(steps: list[ScheduledOp]) -> set[Array]:
    """The arrays that are computed from iotas and scalars alone, by ops that XLA duplicates."""
    blank: set[Array] = set()
    for step in steps:
        if step.kind in (CHEAP, VIEW) and blank.issuperset(step.inputs) and not is_table(step):
            blank.update(step.outputs)
    return blank


def is_table(step: ScheduledOp) -> bool:
    """Whether it is a constant whose elements are in the executable, and not one number."""
    node = step.node
    if node is None or node.role is not Role.CONSTANT or not node.output.shape:
        return False
    return node.read_once(splat_value) is None


def copied_operands(node: Node, operands: list[Array], hardware: Hardware) -> dict[int, int]:
    """A CPU wants channels last, batch axes first, and bf16 only in plain products of pairs."""
    if node.name == "convolution":
        numbers = stablehlo.ConvDimensionNumbers(node.attribute("dimension_numbers"))
        is_in_order = numbers.input_feature_dimension == len(node.output.shape) - 1
        return {} if is_in_order else {0: operands[0].size}
    if node.name != "dot_general":
        return {}
    copied, axes, is_early = {}, contraction.dot_axes(node), has_early_cpu_backend()
    is_emulated = is_early and not hardware.has_bf16_dots and node.output.dtype == "bf16"
    widens = axes.batch[0] or contraction.extent(node).k % 2 or is_emulated
    for side, batch in enumerate(axes.batch):
        value = operands[side].value
        is_widened = value.dtype == "bf16" and bool(widens)
        is_turned = is_early and side == 0 and len(value.shape) - 1 not in axes.contracted[0]
        if is_widened or is_turned or batch != list(range(len(batch))):
            copied[side] = operands[side].size * (1 + is_widened)
    return copied


def bodies_of(node: Node) -> tuple[Block, ...]:
    """The regions that work on whole arrays, unlike a reduction's."""
    return node.regions if node.name in _WITH_BODIES else ()


def operands_of(program: Program, node: Node) -> list[Value]:
    """With those that the index gives to links."""
    is_linked = node.links or node.name == "func.call" or node is node.block.terminator
    return [program.values[each] for each in node.op.operands] if is_linked else node.inputs


def results_of(program: Program, node: Node) -> list[Value]:
    is_linked = node.links or node.name == "func.call"
    return [program.values[each] for each in node.op.results] if is_linked else node.outputs


def nested_in(program: Program, node: Node) -> Iterator[Node]:
    """The ops of `node`'s regions, at any depth."""
    blocks = list(node.regions)
    for block in blocks:
        for inner in program.ops_of(block):
            blocks += inner.regions
            yield inner


def captured_by(program: Program, node: Node) -> list[Value]:
    """What `node`'s regions read from outside it."""
    if node.name in ISOLATED:
        return []
    outside = set(node.block.enclosing())
    read = (value for inner in nested_in(program, node) for value in operands_of(program, inner))
    return list(dict.fromkeys(value for value in read if value.block in outside))


def read_by(program: Program, node: Node) -> list[Value]:
    return operands_of(program, node) + (captured_by(program, node) if node.regions else [])
