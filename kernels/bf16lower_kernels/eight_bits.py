"""The code of `with_8bit_state`, version 1. Checkpoints hold it, so it must not change.

An element is a signed byte `c`, which stands for `(|c| / 127)⁴` of its block's scale. A block is 32
neighbours along one axis, and its scale is its largest size, rounded up to bf16.
Under a negative scale, an element is a float that stands for itself.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bf16lower_kernels.rounding import noise

BLOCK, LEVELS = 32, 127
_LARGEST_SCALE_BITS, _INFINITY_BITS = 0x7F7F, 0x7F800000


def block_axis(shape: tuple[int, ...]) -> int:
    """The last that fills a block, or else the longest. Rows can then be sharded in any way."""
    return max(reversed(range(len(shape))), key=lambda axis: min(shape[axis], BLOCK))


def decode(codes: jax.Array, scales: jax.Array) -> jax.Array:
    levels, spread = codes.astype(jnp.float32), _spread(scales, codes.shape)
    coded = _share(levels) * spread
    return coded if codes.dtype == jnp.int8 else jnp.where(spread < 0, levels, coded)


def plain_scales(x: jax.Array) -> jax.Array:
    """Those under which `x` is left as it is."""
    return jnp.full_like(_scales(x), -1)


def encode(
    x: jax.Array, first: jax.Array, second: jax.Array, least: int = 1
) -> tuple[jax.Array, jax.Array]:
    """Codes and scales, with `x` as their expectation. Only zero gets a level under `least`, since
    an optimizer may divide by it. A NaN or an infinity goes to its block's scale."""
    scales = _scales(x)
    # A division would be stored, and the reciprocal of the largest scales would be flushed to 0.
    root = _spread(1 / jnp.sqrt(scales.astype(jnp.float32)), x.shape)
    share = jnp.abs(x) * root * root
    below = jnp.floor(LEVELS * jnp.sqrt(jnp.sqrt(share)))
    low, high = _share(below), _share(below + 1)
    chance = noise(x, first, second, 23).astype(jnp.int32).astype(jnp.float32) * 2.0**-23
    level = below + (low + chance * (high - low) < share).astype(jnp.float32)
    level = jnp.where(level >= least, jnp.minimum(level, LEVELS), 1)  # A NaN too.
    return jnp.where(x == 0, 0, jnp.where(x < 0, -level, level)).astype(jnp.int8), scales


def _share(level: jax.Array) -> jax.Array:
    return jnp.square(level) * (level * jnp.abs(level)) * np.float32(LEVELS**-4)


def _scales(x: jax.Array) -> jax.Array:
    axis = block_axis(x.shape)
    # As integers, sizes keep their order, and a NaN is the largest on every device.
    sizes = lax.bitcast_convert_type(jnp.abs(x), jnp.int32)
    if ragged := -x.shape[axis] % BLOCK:
        sizes = jnp.pad(sizes, [(0, ragged if at == axis else 0) for at in range(x.ndim)])
    bits = sizes.reshape(*x.shape[:axis], -1, BLOCK, *x.shape[axis + 1 :]).max(axis + 1)
    finite = jnp.minimum((bits + 0xFFFF) >> 16, _LARGEST_SCALE_BITS)
    is_nan = (bits > _INFINITY_BITS).astype(jnp.int32)
    halves = jnp.where(bits < _INFINITY_BITS, finite, (bits >> 16) | is_nan)
    return lax.bitcast_convert_type(halves.astype(jnp.uint16), jnp.bfloat16)


def _spread(scales: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Each element's scale. The codes are never reshaped, so XLA can overwrite them in place."""
    axis = block_axis(shape)
    whole = jnp.repeat(scales.astype(jnp.float32), BLOCK, axis)
    return lax.slice_in_dim(whole, 0, shape[axis], axis=axis)
