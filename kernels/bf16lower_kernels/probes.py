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


def choose_if(one: jax.Array, other: jax.Array, key: jax.Array, word: jax.Array) -> jax.Array:
    return jnp.where(key[word] != 0, one, other)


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


# Sums with random signs, from which the error of every row and column of a large array follows.

SKETCHES, SHORTEST_SKETCHED = 16, 32
LARGEST_SKETCHED = 1e8  # A larger element is a mask, and counts as zero.


def matrix_split(shape: Sequence[int]) -> int:
    """How many leading axes make the rows, where an array is taken as a matrix."""
    if shape[-1] >= SHORTEST_SKETCHED:
        return len(shape) - 1
    return min(range(1, len(shape)), key=lambda n: math.prod(shape[:n]) + math.prod(shape[n:]))


def signs(xp: Any, shape: Sequence[int]) -> Any:
    """For each element, `SKETCHES` signs that only its place decides, and then a 1."""
    places = xp.arange(math.prod(shape), dtype=np.uint32).reshape(*shape, 1)
    word = (places + np.uint32(1)) * np.uint32(0x9E3779B1)
    for factor in (0x7FEB352D, 0x846CA68B):
        word = (word ^ (word >> np.uint32(16))) * np.uint32(factor)
    bits = (word >> np.uint32(32 - SKETCHES)) >> xp.arange(SKETCHES + 1, dtype=np.uint32)
    return 1 - 2 * (bits & np.uint32(1)).astype(np.float32)


def sketch(x: Any) -> list[Any]:
    """For the rows and for the columns: each one's sums with `signs`, and its sum of squares.

    Those that are too short get an empty array. NumPy takes its own arrays, which hold no mask.
    """
    xp: Any = np if isinstance(x, np.ndarray) else jnp
    exactly = {"optimize": True} if xp is np else {"precision": "highest"}
    if xp is jnp:
        x = jnp.where(jnp.abs(x := x.astype(np.float32)) < LARGEST_SKETCHED, x, 0)
    axes, split, found = list(range(x.ndim)), matrix_split(x.shape), []
    for kept, summed in ((axes[:split], axes[split:]), (axes[split:], axes[:split])):
        shape = [x.shape[axis] for axis in summed]
        if math.prod(shape) < SHORTEST_SKETCHED:
            found.append(xp.zeros(0, np.float32))
            continue
        sums = xp.einsum(x, axes, signs(xp, shape), [*summed, x.ndim], [*kept, x.ndim], **exactly)
        squares = np.einsum(x, axes, x, axes, kept) if xp is np else jnp.square(x).sum(summed)
        found.append(xp.concatenate([sums, squares[..., None]], -1))
    return found
