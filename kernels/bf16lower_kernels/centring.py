"""Take the operands' means out of a matmul, so that rounding them loses only what varies."""

import jax
import jax.numpy as jnp
from jax import lax

Axes = tuple[tuple[int, ...], tuple[int, ...]]  # Of the left operand, and of the right one.


def centre(
    left: jax.Array, right: jax.Array, contracted: Axes, batch: Axes
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Both without their means; and a row and a column that make up their product's difference."""
    means = []
    for side, operand in enumerate((left, right)):
        free = tuple(set(range(operand.ndim)) - {*contracted[side], *batch[side]})
        mean = operand.mean(free, keepdims=True)
        # Any number will do, and one row's NaN must not spread to the others.
        means.append(jnp.where(jnp.isfinite(mean), mean, 0))
    rest_of_left, rest_of_right = left - means[0], right - means[1]
    row, column = (
        lax.dot_general(*operands, (contracted, batch), precision=lax.Precision.HIGHEST)
        for operands in ((means[0], right), (rest_of_left, means[1]))
    )
    return rest_of_left, rest_of_right, row, column


def restore(product: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
    return product + column + row
