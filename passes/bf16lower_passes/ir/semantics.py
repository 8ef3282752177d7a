"""What StableHLO's elementwise ops compute, in NumPy, for whatever is evaluated at compile time."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.ir.nodes import Node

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
