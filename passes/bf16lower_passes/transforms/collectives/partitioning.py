"""Choose how an op is split over a mesh, given how its operands and its result are."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import ELEMENTWISE, Role
from bf16lower_passes.ir.shardings import CONSTRAINTS, Axes, Dims, Mesh, Shape

# An op's dimensions are labelled as in an einsum. Those with one label are split alike, a label
# that the result lacks is summed over, and a dimension labelled None cannot be split.
Labels = tuple[Hashable | None, ...]
ROWS = "rows"  # Those of a table that is looked up in or scattered into.


@dataclass(frozen=True)
class Rule:
    operands: dict[int, Labels]  # By their number; the others are scalars or are not sent.
    result: Labels


@dataclass(frozen=True)
class Array:
    shape: Shape
    labels: Labels
    dims: Dims  # As it is, or as it is wanted.
    readers: int = 1  # How many ops would share the cost of moving it.


@dataclass(frozen=True)
class Plan:
    operands: tuple[Dims, ...]
    result: Dims  # As each device computes it.
    summed: Axes  # Along which the devices' results are to be added.
    cuts: tuple[tuple[int, Axes], ...]  # The axes of `summed` that split the total, by dimension.
    rows: Axes

    @property
    def total(self) -> Dims:
        cuts = dict(self.cuts)
        return tuple(axes + cuts.get(axis, ()) for axis, axes in enumerate(self.result))

    @property
    def group(self) -> Axes:
        cutting = [axis for _, axes in self.cuts for axis in axes]
        return (*cutting, *(axis for axis in self.summed if axis not in cutting))


def rule_for(node: Node) -> Rule | None:
    if len(node.outputs) != 1:
        return None
    result = tuple(range(len(node.output.shape)))
    if node.role in ELEMENTWISE or node.name in CONSTRAINTS:
        return Rule({i: result for i, value in enumerate(node.inputs) if value.shape}, result)
    if node.name == "transpose":
        return Rule({0: result}, tuple(node.attribute("permutation")))
    if node.name == "broadcast_in_dim":
        pairs = zip(node.attribute("broadcast_dimensions"), node.inputs[0].shape, strict=True)
        return Rule({0: tuple(axis if size > 1 else None for axis, size in pairs)}, result)
    if node.name == "reduce" and node.role is Role.SUM:
        summed = list(node.attribute("dimensions"))
        labels = tuple(range(len(node.inputs[0].shape)))
        return Rule({0: labels}, tuple(axis for axis in labels if axis not in summed))
    if node.name in ("dot", "dot_general"):
        return _dot_rule(node)
    if node.name == "convolution":
        return _convolution_rule(node)
    if node.name == "gather":
        return _gather_rule(node)
    return _scatter_rule(node) if node.role is Role.SCATTER_ADD else None


def _labels(rank: int, labelled: Iterable[tuple[int, Hashable]]) -> Labels:
    return tuple(map(dict(labelled).get, range(rank)))


def _dot_rule(node: Node) -> Rule:
    axes = contraction.dot_axes(node)
    operands = {}
    for side in (0, 1):
        kinds = {"batch": axes.batch[side], "sum": axes.contracted[side], side: axes.free[side]}
        labelled = [(a, (kind, i)) for kind, group in kinds.items() for i, a in enumerate(group)]
        operands[side] = _labels(len(labelled), labelled)
    order = (("batch", axes.batch[0]), (0, axes.free[0]), (1, axes.free[1]))
    return Rule(operands, tuple((kind, i) for kind, group in order for i in range(len(group))))


def _convolution_rule(node: Node) -> Rule:
    numbers = stablehlo.ConvDimensionNumbers(node.attribute("dimension_numbers"))
    features, batches = (
        node.attribute(f"{kind}_group_count").value for kind in ("feature", "batch")
    )
    batch = "batch" if batches == 1 else None
    summed = "sum" if features == 1 else None
    out = "out" if features == batches == 1 else None
    rank = len(node.output.shape)

    def labels(prefix: str, **named: Hashable) -> Labels:
        pairs = ((getattr(numbers, f"{prefix}_{key}_dimension"), v) for key, v in named.items())
        return _labels(rank, pairs)

    images = labels("input", batch=batch, feature=summed)
    kernel = labels("kernel", input_feature=summed, output_feature=out)
    return Rule({0: images, 1: kernel}, labels("output", batch=batch, feature=out))


def _gather_rule(node: Node) -> Rule:
    numbers = stablehlo.GatherDimensionNumbers(node.attribute("dimension_numbers"))
    table, indices, slices = _lookup_labels(
        node,
        node.output.shape,
        numbers.offset_dims,
        numbers.collapsed_slice_dims,
        numbers.start_index_map,
        (numbers.operand_batching_dims, numbers.start_indices_batching_dims),
        numbers.index_vector_dim,
    )
    return Rule({0: table, 1: indices}, slices)


def _scatter_rule(node: Node) -> Rule:
    numbers = stablehlo.ScatterDimensionNumbers(node.attribute("scatter_dimension_numbers"))
    table, indices, slices = _lookup_labels(
        node,
        node.inputs[2].shape,
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scattered_dims_to_operand_dims,
        (numbers.input_batching_dims, numbers.scatter_indices_batching_dims),
        numbers.index_vector_dim,
    )
    return Rule({1: indices, 2: slices}, table)


def _lookup_labels(
    node: Node,
    slices: Shape,
    window: list[int],
    collapsed: list[int],
    indexed: list[int],
    batching: tuple[list[int], list[int]],
    index_vector: int,
) -> tuple[Labels, Labels, Labels]:
    """For a gather or a scatter: those of the table, of the indices and of the slices."""
    table, indices = node.inputs[:2]
    positions = [axis for axis in range(len(indices.shape)) if axis != index_vector]
    of_table: dict[int, Hashable] = {a: ("at", b) for a, b in zip(*batching, strict=True)}
    outside = [axis for axis in range(len(slices)) if axis not in window]
    of_slices: dict[int, Hashable] = {a: ("at", b) for a, b in zip(outside, positions, strict=True)}
    sliced = [axis for axis in range(len(table.shape)) if axis not in collapsed + batching[0]]
    for axis, slice_axis in zip(sliced, window, strict=True):
        if axis not in indexed and slices[slice_axis] == table.shape[axis]:
            of_table[axis] = of_slices[slice_axis] = ("whole", axis)
    if len(indexed) == 1 and indexed[0] in collapsed and indices.dtype in ("i32", "i64"):
        of_table[indexed[0]] = ROWS
    return (
        _labels(len(table.shape), of_table.items()),
        _labels(len(indices.shape), ((axis, ("at", axis)) for axis in positions)),
        _labels(len(slices), of_slices.items()),
    )


def elements_moved(mesh: Mesh, shape: Shape, source: Dims, target: Dims) -> int:
    """How many elements of its new shard a device does not already hold, on average."""
    held: float = math.prod(shape)
    for old, new in zip(source, target, strict=True):
        shared = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, old, new)))
        held /= mesh.count(old) * mesh.count(new[shared:])
    return max(0, round(math.prod(shape) / mesh.count(itertools.chain(*target)) - held))


def plan_like(leader: Array, operands: tuple[Array, ...], result: Array) -> Plan:
    """XLA's plan for a simple op: split it as `leader`, which has all the labels, is split."""
    return _plan(dict(zip(leader.labels, leader.dims, strict=True)), operands, result)


@functools.lru_cache(maxsize=4096)
def cheapest_plan(
    mesh: Mesh, operands: tuple[Array, ...], result: Array, is_costly: bool
) -> Plan | None:
    """The plan that sends least. One that `is_costly` must first be spread as widely as XLA would.

    None if a costly op is split along a dimension that only XLA knows how to split.
    """
    choices: dict[Hashable, dict[Axes, None]] = {}
    required: set[str] = set()
    for array in (*operands, result):
        for size, label, axes in zip(array.shape, array.labels, array.dims, strict=True):
            if is_costly and axes and (label is None or size % mesh.count(axes)):
                return None
            if label is not None:
                prefixes = (axes[:length] for length in range(len(axes) + 1))
                options = choices.setdefault(label, {})
                options |= {prefix: None for prefix in prefixes if size % mesh.count(prefix) == 0}
            if is_costly and (array is result or label not in result.labels):
                required.update(axes)

    def rank(assignment: dict[Hashable, Axes]) -> tuple[float, ...]:
        used = [axis for axes in assignment.values() for axis in axes]
        if len(used) != len(set(used)):
            return (math.inf,)
        cost = _cost(mesh, _plan(assignment, operands, result), operands, result)
        return (mesh.count(required.difference(used)), cost, -mesh.count(used))

    combinations = itertools.product(*choices.values())
    best = min((dict(zip(choices, axes, strict=True)) for axes in combinations), key=rank)
    return _plan(best, operands, result)


def _plan(assignment: dict[Hashable, Axes], operands: tuple[Array, ...], result: Array) -> Plan:
    def dims(array: Array) -> Dims:
        return tuple(() if label is None else assignment[label] for label in array.labels)

    summed = tuple(
        a for label, axes in assignment.items() if label not in result.labels for a in axes
    )
    cuts = []
    for axis, (computed, wanted) in enumerate(zip(dims(result), result.dims, strict=True)):
        if wanted[: len(computed)] == computed and (
            cutting := tuple(itertools.takewhile(summed.__contains__, wanted[len(computed) :]))
        ):
            cuts.append((axis, cutting))
    rows = assignment.get(ROWS, ())
    return Plan(tuple(map(dims, operands)), dims(result), summed, tuple(cuts), rows)


def _cost(mesh: Mesh, plan: Plan, operands: tuple[Array, ...], result: Array) -> float:
    cost = sum(
        elements_moved(mesh, array.shape, array.dims, dims) / array.readers
        for array, dims in zip(operands, plan.operands, strict=True)
    )
    devices = mesh.count(plan.summed)
    copies = devices // mesh.count(axis for _, axes in plan.cuts for axis in axes)
    cost += math.prod(mesh.local(result.shape, plan.result)) * (devices + copies - 2) / devices
    return cost + elements_moved(mesh, result.shape, plan.total, result.dims)
