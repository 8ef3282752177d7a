"""The code of `with_8bit_state`, version 1. Checkpoints hold it, so it must not change.

An element is a signed byte `c`, which stands for `(|c| / 127)⁴` of its block's scale. A block is 32
neighbours along one axis, and its scale is its largest size, rounded up to bf16.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bf16lower_kernels.rounding import noise

BLOCK, LEVELS = 32, 127
_LARGEST_SCALE_BITS, _INFINITY_BITS = 0x7F7F, 0x7F800000


def block_axis(shape: tuple[int, ...]) -> int:
    """The last of those that waste least. A row of a table then shares no block with another."""
    return min(reversed(range(len(shape))), key=lambda axis: -shape[axis] % BLOCK / shape[axis])


def decode(codes: jax.Array, scales: jax.Array) -> jax.Array:
    level = _in_blocks(codes).astype(jnp.float32)
    share = _share(level) * jnp.sign(level)
    return _as(codes.shape, share * _beside_blocks(scales, codes.shape))


def encode(x: jax.Array, first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Codes and scales, with `x` as their expectation. Only zero becomes zero, since an optimizer
    may divide by it. A NaN or an infinity goes to its block's scale."""
    blocks = _in_blocks(x)
    # As integers, sizes keep their order, and a NaN is the largest on every device.
    bits = lax.bitcast_convert_type(jnp.abs(blocks), jnp.int32).max(block_axis(x.shape) + 1)
    finite = jnp.minimum((bits + 0xFFFF) >> 16, _LARGEST_SCALE_BITS)
    halves = jnp.where(bits < _INFINITY_BITS, finite, (bits >> 16) | (bits > _INFINITY_BITS))
    scales = lax.bitcast_convert_type(halves.astype(jnp.uint16), jnp.bfloat16)

    share = jnp.abs(blocks) / _beside_blocks(scales, x.shape)
    below = jnp.floor(LEVELS * jnp.sqrt(jnp.sqrt(share)))
    low, high = _share(below), _share(below + 1)
    chance = _in_blocks(noise(x, first, second, 23)).astype(jnp.int32) * np.float32(2.0**-23)
    level = below + (low + chance * (high - low) < share)
    level = jnp.where(level >= 1, jnp.minimum(level, LEVELS), 1)  # A NaN too.
    return _as(
        x.shape, jnp.where(blocks == 0, 0, jnp.where(blocks < 0, -level, level)).astype(jnp.int8)
    ), scales


def _share(level: jax.Array) -> jax.Array:
    return jnp.square(jnp.square(level)) * np.float32(LEVELS**-4)


def _in_blocks(x: jax.Array) -> jax.Array:
    axis = block_axis(x.shape)
    widths = [(0, -size % BLOCK if at == axis else 0) for at, size in enumerate(x.shape)]
    whole = jnp.pad(x, widths) if widths[axis][1] else x
    return whole.reshape(*x.shape[:axis], -1, BLOCK, *x.shape[axis + 1 :])


def _beside_blocks(scales: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.expand_dims(scales.astype(jnp.float32), block_axis(shape) + 1)


def _as(shape: tuple[int, ...], blocks: jax.Array) -> jax.Array:
    axis = block_axis(shape)
    whole = blocks.reshape(*shape[:axis], -1, *shape[axis + 1 :])
    return lax.slice_in_dim(whole, 0, shape[axis], axis=axis)
