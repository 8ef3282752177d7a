"""What the check takes of a large array, on its device: some whole rows, and two counts."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

_FEWEST_ROWS = 32


def sample_shape(shape: Sequence[int], most: int) -> tuple[int, ...]:
    """Of at most about `most` elements. The last axis is cut only if few rows would be left."""
    counts = list(shape)
    while math.prod(counts) > most and max(counts) > 2:
        rows = counts[:-1]
        has_rows = math.prod(rows) >= 2 * _FEWEST_ROWS and max(rows) > 2
        axis = int(np.argmax(rows if has_rows else counts))
        counts[axis] = max(counts[axis] // 4, 1) * 2
    return tuple(counts)


def sample(x: jax.Array, most: int) -> jax.Array:
    """Pairs of neighbours along each axis that is cut, at places that only the shape decides."""
    counts = sample_shape(x.shape, most)
    for axis in sorted(range(x.ndim), key=lambda axis: counts[axis] / x.shape[axis]):
        if counts[axis] < x.shape[axis]:
            pairs = _spread(counts[axis] // 2, x.shape[axis] // 2, seed=axis)
            x = jnp.take(x, jnp.stack([2 * pairs, 2 * pairs + 1], 1).ravel(), axis, mode="clip")
    return x


def _spread(count: int, length: int, seed: int) -> jax.Array:
    """One place from each of `count` stretches, so that no part of the array is passed over."""
    numbers, (stretch, spare) = (
        jax.lax.iota(np.uint32, count),
        map(np.uint32, divmod(length, count)),
    )
    hashed = ((numbers + np.uint32(seed + 1)) * np.uint32(0x9E3779B1)) >> np.uint32(8)
    return numbers * stretch + jnp.minimum(numbers, spare) + hashed % stretch


def count_non_finite(x: jax.Array) -> jax.Array:
    """Its NaNs, and its infinities."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):  # XLA would count them as it compiles, slowly.
        return jnp.zeros(2, np.uint32)
    flags = (test(x).astype(np.uint32) for test in (jnp.isnan, jnp.isinf))
    zeros = np.uint32(0), np.uint32(0)
    # As one reduction, it reads `x` once and stores nothing.
    return jnp.stack(jax.lax.reduce(tuple(flags), zeros, _add_both, range(x.ndim)))


def _add_both(one: Sequence[jax.Array], other: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    return one[0] + other[0], one[1] + other[1]
