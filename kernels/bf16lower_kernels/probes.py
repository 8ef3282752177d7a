"""What the check puts into a program to find out where its error comes from."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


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
