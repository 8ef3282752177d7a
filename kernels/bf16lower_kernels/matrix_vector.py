"""A bf16 matrix times an f32 vector, for CPUs without bf16 instructions.

XLA's own bf16 kernels take longer there than reading f32 weights would. These forms become loops
that widen each weight as they read it.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax


def times_rows(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """`matrix @ vector`."""
    return jnp.sum(matrix.astype(jnp.float32) * vector, axis=1)


def times_columns(matrix: jax.Array, vector: jax.Array, *, bands: int) -> jax.Array:
    """`vector @ matrix`. XLA sums down columns slowly, so bands of rows are first added up."""
    height = len(vector) // bands
    products = (
        matrix[start : start + height].astype(jnp.float32) * vector[start : start + height, None]
        for start in range(0, len(vector), height)
    )
    # For a `sum`, jax 0.10.2 would widen the whole matrix first.
    return jnp.ones(height, jnp.float32) @ functools.reduce(lax.add, products)
