"""The shape and the precision of a matmul or convolution."""

import math
import re
from dataclasses import dataclass

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from bf16lower_kernels.native import TARGET_PREFIX
from bf16lower_passes.decisions import Reason
from bf16lower_passes.ir.nodes import ASSUMED_DYNAMIC_SIZE, Mark, Node
from bf16lower_passes.ir.op_table import CONVOLUTION_CALLS

ASKS_FOR_PRECISION = Reason(
    "precision", "the program asks for its precision", "drop its precision setting"
)


@dataclass(frozen=True)
class DotAxes:
    """For the left and the right operand: its batch, free and contracted axes."""

    batch: tuple[list[int], list[int]]
    free: tuple[list[int], list[int]]
    contracted: tuple[list[int], list[int]]


@dataclass(frozen=True)
class Extent:
    """A contraction as `batch` products of [m, k] by [k, n]."""

    batch: int
    m: int
    k: int
    n: int

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.k * self.n


def is_convolution(node: Node) -> bool:
    return node.name in ("convolution", "dynamic_conv")


def is_convolution_call(node: Node) -> bool:
    return _call_target(node).startswith(CONVOLUTION_CALLS)


def is_native_call(node: Node) -> bool:
    return _call_target(node).startswith(TARGET_PREFIX)


def _call_target(node: Node) -> str:
    return str(node.attribute("call_target_name").value) if node.name == "custom_call" else ""


def dot_axes(node: Node) -> DotAxes:
    return node.read_once(_dot_axes)


def _dot_axes(node: Node) -> DotAxes:
    ranks = [len(value.shape) for value in node.inputs]
    batch: tuple[list[int], list[int]]
    if node.name == "dot":
        batch, contracted = ([], []), ([ranks[0] - 1], [0])
    else:
        numbers = stablehlo.DotDimensionNumbers(node.attribute("dot_dimension_numbers"))
        batch = (numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions)
        contracted = (numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions)
    left, right = (
        sorted(set(range(ranks[side])).difference(batch[side], contracted[side])) for side in (0, 1)
    )
    return DotAxes(batch, (left, right), contracted)


def extent(node: Node, dynamic_size: int = ASSUMED_DYNAMIC_SIZE) -> Extent:
    left, right, result = (
        [size if size >= 0 else dynamic_size for size in value.shape]
        for value in (*node.inputs[:2], node.output)
    )
    if is_convolution(node):
        numbers = stablehlo.ConvDimensionNumbers(node.attribute("dimension_numbers"))
        n = right[numbers.kernel_output_feature_dimension]
        return Extent(1, math.prod(result) // max(n, 1), math.prod(right) // max(n, 1), n)
    if node.name == "chlo.ragged_dot":
        return _ragged_extent(node, left, right)
    axes = dot_axes(node)
    batch, m, k = (
        math.prod(left[a] for a in group[0]) for group in (axes.batch, axes.free, axes.contracted)
    )
    return Extent(batch, m, k, math.prod(right[axis] for axis in axes.free[1]))


def _ragged_extent(node: Node, left: list[int], right: list[int]) -> Extent:
    numbers = str(node.attribute("ragged_dot_dimension_numbers"))

    def size(shape: list[int], field: str) -> int:
        listed = re.search(rf"{field}_dimensions = \[([\d, ]+)\]", numbers)
        return max(1, math.prod(shape[int(a)] for a in listed[1].split(","))) if listed else 1

    batch, k = size(left, "lhs_batching"), size(left, "lhs_contracting")
    n = math.prod(right) // (batch * k * size(right, "rhs_group"))
    return Extent(batch, math.prod(left) // (batch * k), k, n)


def asks_for_precision(node: Node) -> bool:
    return node.read_once(_asks_for_precision) and not node.has(Mark.SHORT)


def _asks_for_precision(node: Node) -> bool:
    config = node.attribute("precision_config")
    return node.attribute("algorithm") is not None or "HIGH" in str(config)


def highest_precision(node: Node) -> ir.Attribute:
    dialect = "chlo" if node.name.startswith("chlo.") else "stablehlo"
    return ir.ArrayAttr.get([ir.Attribute.parse(f"#{dialect}<precision HIGHEST>")] * 2)
