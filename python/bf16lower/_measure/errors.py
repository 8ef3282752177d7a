"""How far each result of the lowered function is from the original's."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# A result that is truly zero, as some gradients are, is measured against its siblings.
_SIBLING_SHARE = 1e-3


@dataclass(frozen=True)
class ResultError:
    path: str
    error: float  # Relative L2 error; infinite if the result has a new NaN or infinity.
    new_nans: int
    new_infinities: int


def result_errors(original: Any, lowered: Any) -> tuple[ResultError, ...]:
    pairs = [
        (path, leaf, other)
        for (path, leaf), other in zip(
            jax.tree.leaves_with_path(original), jax.tree.leaves(lowered), strict=True
        )
        if isinstance(leaf, jax.Array) and not jnp.issubdtype(leaf.dtype, jax.dtypes.extended)
    ]
    measures = [_measure(leaf, other) for _, leaf, other in pairs]
    families = [_family(path, leaf, isinstance(original, tuple)) for path, leaf, _ in pairs]
    largest: dict[Any, float] = {}
    for family, (norm, *_) in zip(families, measures, strict=True):
        largest[family] = max(largest.get(family, 0), norm)
    errors = []
    for (path, *_), family, measure in zip(pairs, families, measures, strict=True):
        norm, distance, nans, infinities = measure
        scale = max(norm, _SIBLING_SHARE * largest[family])
        is_lost = nans or infinities or (distance and not scale)
        error = np.inf if is_lost else distance / scale if scale else 0.0
        errors.append(ResultError(f"result{jax.tree_util.keystr(path)}", error, nans, infinities))
    return tuple(errors)


def largest_error(errors: tuple[ResultError, ...]) -> float:
    return max((each.error for each in errors), default=0.0)


def _family(path: tuple[Any, ...], leaf: jax.Array, is_tuple: bool) -> Any:
    """In `(loss, gradients)`, a gradient's siblings are the other gradients."""
    return jnp.issubdtype(leaf.dtype, jnp.inexact), path[0] if is_tuple and len(path) > 1 else None


def _measure(original: jax.Array, lowered: jax.Array) -> tuple[float, float, int, int]:
    wide = np.complex128 if jnp.iscomplexobj(original) else np.float64
    a, b = (np.asarray(x).astype(wide).ravel() for x in (original, lowered))
    finite = np.isfinite(a) & np.isfinite(b)
    nans = infinities = 0
    if not finite.all():
        nans = int(np.sum(np.isnan(b) & ~np.isnan(a)))
        infinities = int(np.sum(np.isinf(b) & (a != b)))
        a, b = a[finite], b[finite]
    return float(np.linalg.norm(a)), float(np.linalg.norm(a - b)), nans, infinities
