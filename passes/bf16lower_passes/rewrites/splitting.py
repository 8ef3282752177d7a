"""The ways in which an op can be computed one slice at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.graph import combiner
from bf16lower_passes.ir.nodes import Node, Place, Value, tensor
from bf16lower_passes.ir.op_table import ELEMENTWISE, HALF, Role

_POINTWISE = frozenset(
    {"and", "or", "xor", "not", "bitcast_convert", "reduce_precision", "sdy.sharding_constraint"}
)


@dataclass(frozen=True)
class Split:
    inputs: tuple[int | None, ...]  # The axis of each input that is cut, or None if it is not.
    output: int | None  # The same for the results, or None if the slices' results combine.


def splits(program: Program, node: Node) -> list[Split]:
    values = (*node.inputs, *node.outputs)
    if (
        node.role is Role.LINK
        or not node.outputs
        or not all(v.dtype and v.is_static for v in values)
    ):
        return []
    if node.role in ELEMENTWISE or node.role is Role.COMPARE or node.name in _POINTWISE:
        return list(_aligned(node)) if len(node.inputs[-1].shape) in (0, _rank(node)) else []
    if node.name == "reduce":
        return list(_of_reduce(node, program.scalars.known.get(node.inputs[-1]) == 0))
    return list(_RULES[node.name](node)) if node.name in _RULES else []


def copy_for_slice(
    program: Program,
    place: Place,
    node: Node,
    split: Split,
    inputs: Sequence[Value],
    share: tuple[int, int],
) -> Node:
    """`node` on sliced `inputs`, which are `share[0] / share[1]` of the whole."""
    axis, shapes = split.output, [list(value.shape) for value in node.outputs]
    dtypes = [value.dtype for value in node.outputs]
    if axis is not None:
        for shape in shapes:
            shape[axis] = shape[axis] * share[0] // share[1]
    elif node.role is Role.CONTRACTION and dtypes[0] in HALF:
        dtypes = ["f32"]
    copy = program.clone(place, node, inputs, list(map(tensor, shapes, dtypes)))
    name = {"slice": "limit_indices", "gather": "slice_sizes"}.get(node.name)
    if name and (cut := split.inputs[0]) is not None:
        sizes = list(node.attribute(name))
        sizes[cut] = min(sizes[cut], inputs[0].shape[cut])
        program.set_attribute(copy, name, ir.DenseI64ArrayAttr.get(sizes))
    return copy


def _rank(node: Node) -> int:
    return len(node.output.shape)


def _aligned(node: Node) -> Iterator[Split]:
    """Along the axes that every array has, at one size."""
    for axis, size in enumerate(node.output.shape):
        if all(value.shape[axis] == size for value in node.inputs if value.shape):
            yield Split(tuple(axis if value.shape else None for value in node.inputs), axis)


def _of_pad(node: Node) -> Iterator[Split]:
    lows = list(node.attribute("edge_padding_low"))
    highs = list(node.attribute("edge_padding_high"))
    return (s for a in range(_rank(node)) if not lows[a] and not highs[a] for s in _along(node, a))


def _along(node: Node, axis: int) -> Iterator[Split]:
    return (split for split in _aligned(node) if split.output == axis)


def _of_iota(node: Node) -> Iterator[Split]:
    return (
        split for split in _aligned(node) if split.output != node.attribute("iota_dimension").value
    )


def _of_top_k(node: Node) -> Iterator[Split]:
    return (Split((axis,), axis) for axis in range(_rank(node) - 1))


def _of_broadcast(node: Node) -> Iterator[Split]:
    sources = {axis: i for i, axis in enumerate(node.attribute("broadcast_dimensions"))}
    for axis, size in enumerate(node.output.shape):
        is_copied = axis in sources and node.inputs[0].shape[sources[axis]] == size
        yield Split((sources[axis] if is_copied else None,), axis)


def _of_transpose(node: Node) -> Iterator[Split]:
    return (Split((source,), axis) for axis, source in enumerate(node.attribute("permutation")))


def _of_reshape(node: Node) -> Iterator[Split]:
    """Axes with as many elements before them are cut alike, even if their sizes differ."""

    def by_prefix(shape: tuple[int, ...]) -> dict[int, int]:
        return {math.prod(shape[:axis]): axis for axis, size in enumerate(shape) if size > 1}

    before, after = by_prefix(node.inputs[0].shape), by_prefix(node.output.shape)
    return (Split((axis,), after[prefix]) for prefix, axis in before.items() if prefix in after)


def _of_reduce(node: Node, starts_at_zero: bool) -> Iterator[Split]:
    reduced, count = list(node.attribute("dimensions")), len(node.outputs)
    kept = [axis for axis in range(len(node.inputs[0].shape)) if axis not in reduced]
    for place, axis in enumerate(kept):
        yield Split((axis,) * count + (None,) * count, place)
    if combiner(node) in ("maximum", "minimum", "and", "or") or (
        combiner(node) == "add" and starts_at_zero
    ):
        yield from (Split((axis, None), None) for axis in reduced)


def _of_dot(node: Node) -> Iterator[Split]:
    axes = contraction.dot_axes(node)
    kept: list[tuple[int | None, int | None]] = list(zip(*axes.batch, strict=True))
    kept += [(axis, None) for axis in axes.free[0]] + [(None, axis) for axis in axes.free[1]]
    yield from (Split(pair, axis) for axis, pair in enumerate(kept))
    yield from (Split(pair, None) for pair in zip(*axes.contracted, strict=True))


def _indexed_axes(
    table: Value,
    slices: Value,
    *,
    window: list[int],
    dropped: list[int],
    batch: dict[int, int],
    indexed: list[int],
    vector_axis: int,
) -> Iterator[tuple[int, int | None, int]]:
    """For a gather or a scatter: the axes of the table, the indices and the slices that agree."""
    outside = [axis for axis in range(len(slices.shape)) if axis not in window]
    for axis, of_indices in batch.items():
        yield axis, of_indices, outside[of_indices - (of_indices > vector_axis)]
    spanned = [axis for axis in range(len(table.shape)) if axis not in (*dropped, *batch)]
    for axis, of_slices in zip(spanned, window, strict=True):
        if axis not in indexed and table.shape[axis] == slices.shape[of_slices]:
            yield axis, None, of_slices


def _of_gather(node: Node) -> Iterator[Split]:
    numbers = stablehlo.GatherDimensionNumbers(node.attribute("dimension_numbers"))
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    for table, indices, slices in _indexed_axes(
        node.inputs[0],
        node.output,
        window=numbers.offset_dims,
        dropped=numbers.collapsed_slice_dims,
        batch=dict(pairs),
        indexed=numbers.start_index_map,
        vector_axis=numbers.index_vector_dim,
    ):
        yield Split((table, indices), slices)


def _of_scatter(node: Node) -> Iterator[Split]:
    if len(node.outputs) > 1:
        return
    numbers = stablehlo.ScatterDimensionNumbers(node.attribute("scatter_dimension_numbers"))
    pairs = zip(numbers.input_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    for table, indices, slices in _indexed_axes(
        node.output,
        node.inputs[2],
        window=numbers.update_window_dims,
        dropped=numbers.inserted_window_dims,
        batch=dict(pairs),
        indexed=numbers.scattered_dims_to_operand_dims,
        vector_axis=numbers.index_vector_dim,
    ):
        yield Split((table, indices, slices), table)


_RULES = {
    "slice": _aligned,
    "concatenate": _aligned,
    "pad": _of_pad,
    "iota": _of_iota,
    "chlo.top_k": _of_top_k,
    "broadcast_in_dim": _of_broadcast,
    "transpose": _of_transpose,
    "reshape": _of_reshape,
    "dot": _of_dot,
    "dot_general": _of_dot,
    "gather": _of_gather,
    "scatter": _of_scatter,
}
