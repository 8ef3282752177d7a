"""What the check puts into a program: samples of its results, and switches on its errors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# What the check puts into a program to find out where its error comes from.


def round_to(x: jax.Array, exponent: int, mantissa: int) -> jax.Array:
    return lax.reduce_precision(x, exponent, mantissa)


def perturb(x: jax.Array, share: float) -> jax.Array:
    """Each element changed by a share that its own bits decide. Whole numbers may be labels."""
    hashed = lax.bitcast_convert_type(x, np.uint32) * np.uint32(0x9E3779B1)
    hashed = (hashed ^ (hashed >> 15)) * np.uint32(0x846CA68B)
    noise = lax.bitcast_convert_type(hashed, np.int32).astype(np.float32) / np.float32(2**31)
    return lax.select(x == jnp.round(x), x, x * (1 + np.float32(share) * noise))


def _is_selected(key: jax.Array, number: jax.Array) -> jax.Array:
    return (key[2] <= number) & (number < key[3])


def round_in_range(
    x: jax.Array, key: jax.Array, number: jax.Array, exponent: int, mantissa: int
) -> jax.Array:
    return lax.select(_is_selected(key, number), round_to(x, exponent, mantissa), x)


def heal_outside_range(
    x: jax.Array, key: jax.Array, number: jax.Array, *sources: jax.Array
) -> jax.Array:
    """`x` with 1 in place of each NaN or infinity that `sources` did not already have."""
    is_made = ~jnp.isfinite(x)
    for source in sources:
        is_sound = ~jnp.isnan(source) if len(sources) > 1 else jnp.isfinite(source)
        is_made &= is_sound if source.shape == x.shape else is_sound.all()
    return lax.select(is_made & ~_is_selected(key, number), jnp.ones_like(x), x)


# What the check takes of a large array, on its device: some whole rows, and two counts.

_FEWEST_ROWS = 32
# A model has hundreds of results, and the ops that compute their places would outnumber its own.
_MOST_CONSTANT_PLACES = 2**13


def sample_shape(shape: Sequence[int], most: int) -> tuple[int, ...]:
    """Of at most about `most` elements. The last axis is cut only if few rows would be left."""
    counts = list(shape)
    while math.prod(counts) > most and max(counts) > 2:
        rows = counts[:-1]
        has_rows = math.prod(rows) >= 2 * _FEWEST_ROWS and max(rows) > 2
        axis = int(np.argmax(rows if has_rows else counts))
        counts[axis] = max(counts[axis] // 4, 1) * 2
    return tuple(counts)


def sample(x: Any, most: int) -> Any:
    """Pairs of neighbours along each axis that is cut, at places that only the shape decides.
    A NumPy array's are taken by NumPy."""
    counts, is_host = sample_shape(x.shape, most), isinstance(x, np.ndarray)
    for axis in sorted(range(x.ndim), key=lambda axis: counts[axis] / x.shape[axis]):
        if counts[axis] < x.shape[axis]:
            xp = np if is_host or counts[axis] <= _MOST_CONSTANT_PLACES else jnp
            pairs = _spread(xp, counts[axis] // 2, x.shape[axis] // 2, seed=axis)
            places = xp.stack([2 * pairs, 2 * pairs + 1], 1).reshape(-1, 1)
            x = x.take(places[:, 0], axis) if is_host else _take(x, places, axis)
    return x


def _take(x: jax.Array, places: Any, axis: int) -> jax.Array:
    """One op, where `jnp.take` writes several."""
    others = tuple(each for each in range(x.ndim) if each != axis)
    numbers = jax.lax.GatherDimensionNumbers(others, (axis,), (axis,))
    sizes = *x.shape[:axis], 1, *x.shape[axis + 1 :]
    return jax.lax.gather(x, places, numbers, sizes, mode="promise_in_bounds")


def _spread(xp: Any, count: int, length: int, seed: int) -> Any:
    """One place from each of `count` stretches, so that no part of the array is passed over."""
    numbers = xp.arange(count, dtype=np.uint32)
    stretch, spare = map(np.uint32, divmod(length, count))
    hashed = ((numbers + np.uint32(seed + 1)) * np.uint32(0x9E3779B1)) >> np.uint32(8)
    return numbers * stretch + xp.minimum(numbers, spare) + hashed % stretch


def count_non_finite(x: jax.Array) -> jax.Array:
    """How many NaNs `x` holds, and how many infinities."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):  # XLA would count them as it compiles, slowly.
        return jnp.zeros(2, np.uint32)
    flags = (test(x).astype(np.uint32) for test in (jnp.isnan, jnp.isinf))
    zeros = np.uint32(0), np.uint32(0)
    # As one reduction, it reads `x` once and stores nothing.
    return jnp.stack(jax.lax.reduce(tuple(flags), zeros, _add_both, range(x.ndim)))


def _add_both(one: Sequence[jax.Array], other: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    return one[0] + other[0], one[1] + other[1]
