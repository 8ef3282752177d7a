"""What StableHLO's elementwise ops and constants compute, in NumPy, at compile time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.ir.nodes import Node

# What StableHLO's elementwise ops compute, in NumPy, for whatever is evaluated at compile time.

NUMPY_DTYPES: dict[str, Any] = {
    "i1": np.bool_,
    "bf16": ml_dtypes.bfloat16,
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{u}i{bits}": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}
COMPARISONS: dict[str, Callable[..., Any]] = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
UFUNCS: dict[str, Any] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "negate": np.negative,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "abs": np.abs,
    "exponential": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "power": np.float_power,
    "chlo.square": np.square,
    "is_finite": np.isfinite,
    "select": np.where,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
}


def comparison_direction(compare: Node) -> str:
    """A key of `COMPARISONS`."""
    return str(stablehlo.ComparisonDirectionAttr(compare.attribute("comparison_direction")).value)


def ufunc_of(node: Node) -> Callable[..., Any] | None:
    """The function that computes `node` from its operands, if NumPy has one."""
    if node.name == "compare":
        return COMPARISONS[comparison_direction(node)]
    is_integer_division = node.name == "divide" and not node.output.is_float
    return None if is_integer_division else UFUNCS.get(node.name)


# Read the elements of constants.


def splat_value(constant: Node) -> float | None:
    """The number that a constant repeats, if it is one number."""
    is_real = constant.output.is_float or constant.output.dtype.startswith(("i", "ui"))
    # MLIR's bindings raise as they read a complex constant.
    attribute = constant.attribute("value") if is_real else None
    if isinstance(attribute, ir.DenseElementsAttr) and attribute.is_splat:
        return float(attribute.get_splat_value().value)
    return None


def f32_table(constant: Node) -> np.ndarray | None:
    """The elements of an f32 constant that is not a splat, without copying them."""
    attribute = constant.attribute("value") if constant.output.dtype == "f32" else None
    is_dense = isinstance(attribute, ir.DenseElementsAttr) and not attribute.is_splat
    if is_dense and constant.output.size:
        return np.asarray(attribute).reshape(-1)
    return None


def has_fractions(table: np.ndarray) -> bool:
    # The first few elements settle it for weights, which can take gigabytes.
    return any(np.any(part != np.round(part)) for part in (table[:64], table))
