"""Read the elements of constants."""

import numpy as np
from jaxlib.mlir import ir

from bf16lower_passes.ir.nodes import Node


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
