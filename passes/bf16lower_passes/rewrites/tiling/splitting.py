"""The ways in which an op can be computed one slice at a time, and how to copy it for one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from jaxlib.mlir import ir

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.axes import ROWS, Labels, axes_of
from bf16lower_passes.ir.graph import identity
from bf16lower_passes.ir.nodes import Node, Place, Value, tensor
from bf16lower_passes.ir.op_table import BITWISE, ELEMENTWISE, Role
from bf16lower_passes.ir.reductions import can_regroup
from bf16lower_passes.ir.walks import walk

# The ways in which an op can be computed one slice at a time.


@dataclass(frozen=True)
class Split:
    """One way to compute an op a slice at a time."""

    inputs: tuple[int | None, ...]  # The axis of each input that is cut, or None if it is not.
    output: int | None  # The same for the results, or None if the slices' results combine.


def splits(node: Node) -> list[Split]:
    """The ways to tile `node`, one for each axis that can be cut, with the result's axes first."""
    is_static = all(value.dtype and value.is_static for value in (*node.inputs, *node.outputs))
    if not is_static or (axes := axes_of(node)) is None:
        return []
    labels = list(axes.result)
    if _combines_slices(node):
        labels += axes.inputs[0]

    def position(label: Hashable, of: Labels) -> int | None:
        return of.index(label) if label in of else None

    return [
        Split(tuple(position(label, each) for each in axes.inputs), position(label, axes.result))
        for label in dict.fromkeys(labels)
        if label not in (None, ROWS)
    ]


def _combines_slices(node: Node) -> bool:
    """Whether slices along an axis that `node` reduces give parts that combine to its result."""
    return can_regroup(node) if node.name == "reduce" else node.role is Role.CONTRACTION


def cut_axes(node: Node, split: Split) -> list[tuple[Value, int]]:
    """The inputs and results of `node` that `split` cuts, each with the axis that is cut."""
    axes = (*split.inputs, *[split.output] * len(node.outputs))
    pairs = zip((*node.inputs, *node.outputs), axes, strict=True)
    return [(value, axis) for value, axis in pairs if axis is not None]


def follow_cut(
    members: set[Node],
    start: tuple[Value, int],
    options: Callable[[Node], list[Split]],
    is_inside: Callable[[Value], bool],
) -> dict[Node, Split]:
    """The split of each member that cutting one value along one axis forces, through the values
    that are inside. The caller tests whether the splits agree."""
    chosen: dict[Node, Split] = {}

    def choose(cut: tuple[Value, int]) -> list[tuple[Value, int]]:
        further = []
        for node in members.intersection((cut[0].producer, *cut[0].users)).difference(chosen):
            if split := next((s for s in options(node) if cut in cut_axes(node, s)), None):
                chosen[node] = split
                further += [each for each in cut_axes(node, split) if is_inside(each[0])]
        return further

    walk([start], choose)
    return chosen


# The ops that can be run again on a tile, and how to copy one.

Shape = tuple[int, ...]
_NOT_COPIED = frozenset({"gather", "scatter", "convolution", "chlo.top_k"})


@dataclass(frozen=True)
class Step:
    """How a value is computed."""

    node: Node  # An op, a link that only hands a value on, or a loop of elementwise ops.
    inputs: tuple[Value, ...]


def is_copyable(node: Node) -> bool:
    """Whether `node` is an op with known axes, or a barrier's link."""
    if node.role is Role.LINK:
        return node.name == "optimization_barrier"
    is_static = all(value.dtype and value.is_static for value in (*node.inputs, *node.outputs))
    return is_static and node.name not in _NOT_COPIED and axes_of(node) is not None


def step_of(program: Program, value: Value) -> Step | None:
    """None for a value that can only be read, not computed again."""
    node = value.producer
    if node.name == "while" and node.role is Role.LINK:
        if node.is_invariant:
            return Step(node, (node.inputs[0],))
        loop = owner_of(program, node)
        if value is node.outputs[2] and _is_elementwise_loop(program, loop, value.shape):
            return Step(loop, tuple(link.inputs[0] for link in loop.links))
        return None
    return Step(node, tuple(node.inputs)) if is_copyable(node) else None


def step_splits(step: Step, value: Value) -> list[Split]:
    """The ways to cut `step`, which computes `value`, with every cut axis at one length."""
    node, axes = step.node, range(len(value.shape))
    if node.role in (Role.LINK, Role.IOTA) or node.name == "while":
        alike = [each.shape == value.shape for each in step.inputs]
        return [Split(tuple(axis if is_cut else None for is_cut in alike), axis) for axis in axes]
    found = splits(node)
    if node.name == "reshape":
        before = node.inputs[0].shape
        return [s for s in found if before[s.inputs[0] or 0] == value.shape[s.output or 0]]
    return found


def source_splits(step: Step, value: Value) -> list[Split]:
    """The ways to compute one tile of `value`, whose inputs may be longer than the tiles cover.

    So a mask may be the corner of a larger table.
    """
    if step.node.name != "slice":
        return step_splits(step, value)
    bounds = zip(*map(step.node.attribute, ("start_indices", "strides")), strict=True)
    return [Split((axis,), axis) for axis, pair in enumerate(bounds) if pair == (0, 1)]


def copy_step(
    program: Program, place: Place, node: Node, inputs: Sequence[Value], value: Value, like: ir.Type
) -> Value:
    """What stands for `value`, with the type `like`, when `node` runs on `inputs`."""
    shape = tuple(like.shape)
    if node.role is Role.LINK:
        return inputs[0]
    if node.name == "while":
        return _copy_loop(program, place, node, inputs, value, shape)
    types = [like if each is value else tensor(shape, each.dtype) for each in node.outputs]
    copy = program.clone(place, node, inputs, types)
    if node.role is Role.CONSTANT:
        program.set_attribute(
            copy,
            "value",
            ir.DenseElementsAttr.get_splat(like, node.attribute("value").get_splat_value()),
        )
    elif node.name == "slice":
        bounds = zip(node.attribute("limit_indices"), value.shape, shape, strict=True)
        limits = [limit if new == old else new for limit, old, new in bounds]
        program.set_attribute(copy, "limit_indices", limits)
    elif node.name == "gather":
        table = zip(
            node.attribute("slice_sizes"), node.inputs[0].shape, inputs[0].shape, strict=True
        )
        sizes = [new if size == old else size for size, old, new in table]
        program.set_attribute(copy, "slice_sizes", sizes)
    program.inherit_id(copy, node)
    return copy.outputs[node.outputs.index(value)]


def retire(program: Program, link: Node) -> None:
    """Make a link that nothing reads carry a scalar, in place of its array."""
    owner = owner_of(program, link)
    program.set_input(link, 0, program.zeros(Place.before(owner), (), link.output.dtype))
    if link.name == "while":
        program.set_input(link, 1, link.outputs[1])
    for value in link.outputs:
        program.set_shape(value, ())


def _is_elementwise_loop(program: Program, loop: Node, shape: Shape) -> bool:
    """Whether `loop` maps the elements of its arrays of `shape`, as drawing random bits does."""

    def fits(node: Node) -> bool:
        if node.regions or any(value.block is not node.block for value in node.inputs):
            return False
        if all(value.shape != shape for value in (*node.inputs, *node.outputs)):
            return node is node.block.terminator or node.role is Role.CONSTANT or is_copyable(node)
        is_map = node.role in ELEMENTWISE or node.name in BITWISE
        return is_map or (node.name == "broadcast_in_dim" and not node.inputs[0].shape)

    carried = all(link.inputs[1].block is loop.regions[1] for link in loop.links)
    return carried and all(fits(node) for body in loop.regions for node in program.ops_of(body))


def _copy_loop(
    program: Program, place: Place, loop: Node, inputs: Sequence[Value], value: Value, shape: Shape
) -> Value:
    copy = program.clone(place, loop, inputs, [result.type for result in loop.op.results])
    inner = [node for body in copy.regions for node in program.ops_of(body)]
    for node in (*copy.links, *inner):
        for each in node.outputs:
            if each.shape == value.shape:
                program.set_shape(each, shape)
    return copy.links[loop.links.index(value.producer)].outputs[2]


def owner_of(program: Program, link: Node) -> Node:
    """The loop or the barrier that `link` crosses."""
    return program.nodes[identity(link.op)]


def erase_dead(program: Program, values: Iterable[Value]) -> None:
    """Erase what is behind `values` and unused, bitwise ops and masks that loops carry included."""
    pending = [value.producer for value in values]
    while pending:
        node = pending.pop()
        if node.outputs and node.is_carry and _is_dead_loop(program, node):
            loop = owner_of(program, node)
            pending += [link.inputs[0].producer for link in loop.links]
            program.erase(loop)
        if not node.outputs or any(user is not node for v in node.outputs for user in v.users):
            continue
        if node.role is Role.LINK:
            is_plain = node.name in ("while", "optimization_barrier") and node.is_invariant
            if is_plain and node.output.shape:
                pending.append(node.inputs[0].producer)
                retire(program, node)
        elif node.role in (Role.CONSTANT, Role.BUFFER) or is_copyable(node):
            pending += [value.producer for value in node.inputs]
            program.erase(node)


def _is_dead_loop(program: Program, link: Node) -> bool:
    loop = owner_of(program, link)
    is_read = any(each.outputs[2].users for each in loop.links)
    return not is_read and _is_elementwise_loop(program, loop, link.output.shape)
