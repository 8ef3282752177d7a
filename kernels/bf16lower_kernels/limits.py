"""Test, as a program runs, what a rewrite assumed of its values."""

import jax
import jax.numpy as jnp


def is_within(x: jax.Array, *, low: float, high: float) -> jax.Array:
    """Whether every element is between the limits, which no NaN is."""
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return jnp.all((wide >= low) & (wide <= high))
