"""How the axes of each op go together. Tiling and sharding both read this one table.

An op's axes are labelled as in an einsum. Axes with one label are cut alike. If the result lacks a
label, the op combines the elements along it. An axis labelled None cannot be cut.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import BITWISE, ELEMENTWISE, ROLES, Role
from bf16lower_passes.ir.reductions import has_neutral_start

Labels = tuple[Hashable | None, ...]
# The rows of a table that is looked up in or scattered into. Cutting them shifts the indices.
ROWS = "rows"


@dataclass(frozen=True)
class Axes:
    """A label for each axis of each input, and of the results, which all have one shape."""

    inputs: tuple[Labels, ...]
    result: Labels


class Lookup(NamedTuple):
    """The dimension numbers of a gather or a scatter, under one set of names."""

    window: list[int]  # The axes of the slices that run along the table.
    collapsed: list[int]  # The axes of the table that the slices lack.
    indexed: list[int]  # The axes of the table that an index has an entry for.
    batching: tuple[list[int], list[int]]  # Of the table, and of the indices.
    index_vector: int


def lookup_of(node: Node) -> Lookup:
    if node.name == "gather":
        n = stablehlo.GatherDimensionNumbers(node.attribute("dimension_numbers"))
        axes = n.offset_dims, n.collapsed_slice_dims, n.start_index_map
        batching = n.operand_batching_dims, n.start_indices_batching_dims
    else:
        n = stablehlo.ScatterDimensionNumbers(node.attribute("scatter_dimension_numbers"))
        axes = n.update_window_dims, n.inserted_window_dims, n.scattered_dims_to_operand_dims
        batching = n.input_batching_dims, n.scatter_indices_batching_dims
    return Lookup(*axes, batching, n.index_vector_dim)


def axes_of(node: Node) -> Axes | None:
    """None for an op that is not in the table, or has an attribute that the table does not know."""
    if node.role is Role.LINK or not node.outputs or node.name not in TABLE:
        return None
    return TABLE[node.name](node) if node.read_once(_is_described) else None


def _is_described(node: Node) -> bool:
    """An attribute with a dialect's prefix does not change what an op computes."""
    return all(name in _DESCRIBED or "." in name for name in node.op.attributes)


def _aligned_axes(node: Node, fixed: Iterable[int] = ()) -> Axes | None:
    """The axes that every array has at one size go together, but for those that are `fixed`."""
    shape, arrays = node.output.shape, [value.shape for value in node.inputs if value.shape]
    if any(len(other) != len(shape) for other in arrays):
        return None
    free = set(range(len(shape))).difference(fixed)
    labels = tuple(
        axis if axis in free and all(other[axis] == size for other in arrays) else None
        for axis, size in enumerate(shape)
    )
    return Axes(tuple(labels if value.shape else () for value in node.inputs), labels)


def _bitcast_axes(node: Node) -> Axes | None:
    return _aligned_axes(node) if node.inputs[0].shape == node.output.shape else None


def _pad_axes(node: Node) -> Axes | None:
    edges = zip(*(node.attribute(f"edge_padding_{end}") for end in ("low", "high")), strict=True)
    return _aligned_axes(node, [axis for axis, pair in enumerate(edges) if any(pair)])


def _iota_axes(node: Node) -> Axes | None:
    return _aligned_axes(node, [node.attribute("iota_dimension").value])


def _top_k_axes(node: Node) -> Axes | None:
    return _aligned_axes(node, [len(node.output.shape) - 1])


def _transpose_axes(node: Node) -> Axes:
    return Axes((tuple(range(len(node.output.shape))),), tuple(node.attribute("permutation")))


def _broadcast_axes(node: Node) -> Axes:
    pairs = zip(node.attribute("broadcast_dimensions"), node.inputs[0].shape, strict=True)
    source = tuple(axis if size > 1 else None for axis, size in pairs)
    return Axes((source,), tuple(range(len(node.output.shape))))


def _reshape_axes(node: Node) -> Axes:
    """Axes with as many elements before them are cut alike, even if their sizes differ."""
    before, after = (
        [(math.prod(shape[:axis]) or None) if size > 1 else None for axis, size in enumerate(shape)]
        for shape in (node.inputs[0].shape, node.output.shape)
    )
    source = tuple(label if label in after else None for label in before)
    return Axes((source,), tuple(label if label in before else None for label in after))


def _reduce_axes(node: Node) -> Axes | None:
    if not has_neutral_start(node):
        return None
    reduced, count = list(node.attribute("dimensions")), len(node.outputs)
    labels = tuple(range(len(node.inputs[0].shape)))
    return Axes((labels,) * count + ((),) * count, tuple(a for a in labels if a not in reduced))


def _labels(rank: int, labelled: Iterable[tuple[int, Hashable]]) -> Labels:
    return tuple(map(dict(labelled).get, range(rank)))


def _dot_axes(node: Node) -> Axes:
    axes = contraction.dot_axes(node)
    operands = {}
    for side in (0, 1):
        kinds = {"batch": axes.batch[side], "sum": axes.contracted[side], side: axes.free[side]}
        labelled = [(a, (kind, i)) for kind, group in kinds.items() for i, a in enumerate(group)]
        operands[side] = _labels(len(labelled), labelled)
    order = (("batch", axes.batch[0]), (0, axes.free[0]), (1, axes.free[1]))
    return Axes(
        (operands[0], operands[1]),
        tuple((kind, i) for kind, group in order for i in range(len(group))),
    )


def _convolution_axes(node: Node) -> Axes:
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
    return Axes((images, kernel), labels("output", batch=batch, feature=out))


def _lookup_axes(node: Node) -> Axes | None:
    if len(node.outputs) > 1:
        return None
    window, collapsed, indexed, batching, index_vector = lookup_of(node)
    table, indices = node.inputs[:2]
    slices = (node.output if node.name == "gather" else node.inputs[2]).shape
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
    whole, parts = (
        _labels(len(table.shape), of_table.items()),
        _labels(len(slices), of_slices.items()),
    )
    at = _labels(len(indices.shape), ((axis, ("at", axis)) for axis in positions))
    return Axes((whole, at), parts) if node.name == "gather" else Axes((whole, at, parts), whole)


_ATTRIBUTES = """accuracy algorithm batch_group_count broadcast_dimensions compare_type
    comparison_direction dimension dimension_numbers dimensions dot_dimension_numbers
    edge_padding_high edge_padding_low exponent_bits feature_group_count indices_are_sorted
    interior_padding iota_dimension is_stable k largest lhs_dilation limit_indices mantissa_bits
    padding permutation precision_config result_accuracy result_layout rhs_dilation
    scatter_dimension_numbers sharding slice_sizes source_layout start_indices strides
    unique_indices window_reversal window_strides xla_shape"""
_DESCRIBED = frozenset(_ATTRIBUTES.split())
_POINTWISE = [name for name, role in ROLES.items() if role in ELEMENTWISE or role is Role.COMPARE]
_ALIGNED = "reduce_precision slice concatenate sdy.sharding_constraint sdy.reshard"
TABLE: dict[str, Callable[[Node], Axes | None]] = {
    **dict.fromkeys([*_POINTWISE, *BITWISE, *_ALIGNED.split()], _aligned_axes),
    "bitcast_convert": _bitcast_axes,
    "pad": _pad_axes,
    "iota": _iota_axes,
    "chlo.top_k": _top_k_axes,
    "transpose": _transpose_axes,
    "broadcast_in_dim": _broadcast_axes,
    "reshape": _reshape_axes,
    "reduce": _reduce_axes,
    "dot": _dot_axes,
    "dot_general": _dot_axes,
    "convolution": _convolution_axes,
    "gather": _lookup_axes,
    "scatter": _lookup_axes,
}
