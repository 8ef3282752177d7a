"""The cross-entropy of `hidden @ weights`, one tile of logits at a time.

A tile is all the rows and a run of classes. The batch is never sliced or reshaped, so it stays
sharded as it came, and each tile of the weights' gradient is summed across devices just once.
The backward pass computes each tile again.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from bf16lower_kernels.cross_entropy import (
    LossOptions,
    RowStatistics,
    accumulator_dtype,
    logits_gradient,
    row_losses,
)

TILE_ELEMENTS = 2**22
# With fewer classes, adding up the gradient of `hidden` costs as much as the matmuls do.
MIN_TILE_CLASSES = 512
_LANES = 128


def tile_classes(hidden: jax.Array, weights: jax.Array) -> int:
    """How many classes a tile takes: tiles of equal size that just cover them all."""
    rows, classes = math.prod(hidden.shape[:-1]), weights.shape[1]
    most = MIN_TILE_CLASSES
    if not jax.export.is_symbolic_dim(rows):
        most = max(most, TILE_ELEMENTS // max(rows, 1))
    tiles = -(-classes // most)
    return min(classes, -(-classes // (tiles * _LANES)) * _LANES)


def _explicit_sharding(array: jax.Array) -> NamedSharding | None:
    sharding = jax.typeof(array).sharding
    return sharding if sharding.mesh.explicit_axes else None


def _zeros_like(array: jax.Array, dtype: jnp.dtype) -> jax.Array:
    # Outside `jax.set_mesh`, the zeros of a replicated array can lose its mesh.
    zeros, sharding = jnp.zeros_like(array, dtype), _explicit_sharding(array)
    return zeros if sharding is None else jax.reshard(zeros, sharding)


def _product(
    lhs: jax.Array, rhs: jax.Array, lhs_axes: range, rhs_axes: range, like: jax.Array | None = None
) -> jax.Array:
    """A contraction that accumulates in f32. On an explicit mesh, it is sharded as `like` is."""
    dot = functools.partial(
        lax.dot_general,
        dimension_numbers=((tuple(lhs_axes), tuple(rhs_axes)), ((), ())),
        preferred_element_type=accumulator_dtype(lhs),
        out_sharding=None if like is None else _explicit_sharding(like),
    )
    if lhs.dtype != jnp.bfloat16:
        return dot(lhs, rhs)

    # Before jax 0.12.1 the CPU cannot run this dot once a transpose is folded into it.
    def fenced(*operands: jax.Array) -> jax.Array:
        return lax.optimization_barrier(dot(*map(lax.optimization_barrier, operands)))

    return lax.platform_dependent(lhs, rhs, cpu=fenced, default=dot)


def _tile(
    hidden: jax.Array, weights: jax.Array, labels: jax.Array, first: jax.Array, tile: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The weights, logits and label places of the classes from `first` on."""
    # Padding would copy the weights, so a short last tile starts early and masks the overlap.
    start = jnp.minimum(first, weights.shape[1] - tile)
    columns = lax.dynamic_slice_in_dim(weights, start, tile, axis=1)
    logits = _product(hidden, columns, range(hidden.ndim - 1, hidden.ndim), range(1))
    if weights.shape[1] % tile:
        overlap = jnp.arange(tile, dtype=jnp.int32) < first - start
        logits = jnp.where(lax.expand_dims(overlap, range(labels.ndim)), -jnp.inf, logits)
    return columns, logits, jnp.where(labels >= first, labels - start, -1)


def _firsts(weights: jax.Array, tile: int) -> jax.Array:
    return tile * jnp.arange(-(-weights.shape[1] // tile), dtype=jnp.int32)


Residuals = tuple[jax.Array, jax.Array, jax.Array, RowStatistics]


def forward(
    hidden: jax.Array, weights: jax.Array, labels: jax.Array, options: LossOptions, tile: int
) -> tuple[jax.Array, Residuals]:
    def add_tile(stats: RowStatistics, first: jax.Array) -> tuple[RowStatistics, None]:
        _, logits, places = _tile(hidden, weights, labels, first, tile)
        return stats.merge(RowStatistics.of(logits, places, options)), None

    empty = RowStatistics.empty(labels.astype(accumulator_dtype(hidden)))
    stats, _ = lax.scan(add_tile, empty, _firsts(weights, tile))
    return row_losses(stats, labels, options), (hidden, weights, labels, stats)


def backward(
    options: LossOptions, tile: int, residuals: Residuals, cotangent: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    hidden, weights, labels, stats = residuals
    rank = labels.ndim
    # Transposed once, out here: a CPU dot is slow if its left operand is transposed.
    features = jnp.moveaxis(hidden, -1, 0)

    def add_tile(
        gradients: tuple[jax.Array, jax.Array], first: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], None]:
        d_hidden, d_weights = gradients
        columns, logits, places = _tile(hidden, weights, labels, first, tile)
        d_logits = logits_gradient(logits, places, stats, labels, cotangent, options)
        d_logits = d_logits.astype(hidden.dtype)
        d_hidden += _product(d_logits, columns, range(rank, rank + 1), range(1, 2), like=hidden)
        d_columns = _product(features, d_logits, range(1, rank + 1), range(rank), like=weights)
        d_columns = d_columns.astype(weights.dtype)
        return (d_hidden, lax.dynamic_update_slice_in_dim(d_weights, d_columns, first, 1)), None

    zeros = _zeros_like(hidden, accumulator_dtype(hidden)), _zeros_like(weights, weights.dtype)
    # In reverse, so that the overlap of a short last tile is overwritten by its owner.
    (d_hidden, d_weights), _ = lax.scan(add_tile, zeros, _firsts(weights, tile), reverse=True)
    return d_hidden.astype(hidden.dtype), d_weights, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def linear_cross_entropy(
    hidden: jax.Array, weights: jax.Array, labels: jax.Array, options: LossOptions, tile: int
) -> jax.Array:
    """The loss of each row of `hidden @ weights`.

    The two have one dtype. Under `shard_map`, all three operands vary over the same axes. On an
    explicit mesh, `labels` is sharded as the rows are, and nothing else is sharded.
    """
    return forward(hidden, weights, labels, options, tile)[0]


linear_cross_entropy.defvjp(forward, backward)
