"""A scatter-add that sums in f32 and rounds each row once, without an f32 copy of the table."""

import jax
import jax.numpy as jnp
from jax import lax


def add_to_rows(
    table: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    indexed: tuple[int, ...],
    window: tuple[int, ...],
    negated: bool,
) -> jax.Array:
    """`indices[..., i]` counts along `table`'s axis `indexed[i]`. `window` are the axes of
    `updates` that are the table's other axes. A row outside the table is dropped."""
    row_shape = tuple(updates.shape[axis] for axis in window)
    places = indices.reshape(-1, len(indexed))
    rows = jnp.moveaxis(updates, window, tuple(range(-len(window), 0))).reshape(-1, *row_shape)
    leader = _leaders(places)
    sums = jax.ops.segment_sum(rows.astype(jnp.float32), leader, len(leader))
    row_axes, collapsed = tuple(range(1, 1 + len(window))), tuple(sorted(indexed))
    sizes = [1 if axis in indexed else size for axis, size in enumerate(table.shape)]
    mode = "promise_in_bounds"  # Which leaves them to XLA's own rules.
    reading = lax.GatherDimensionNumbers(row_axes, collapsed, indexed)
    old = lax.gather(table, places, reading, sizes, mode=mode).astype(jnp.float32)
    new = (old - sums if negated else old + sums).astype(table.dtype)
    writing = lax.ScatterDimensionNumbers(row_axes, collapsed, indexed)
    # Equal places write equal bits, so their order does not matter.
    return lax.scatter(table, places, new.at[leader].get(mode=mode), writing, mode=mode)


def _leaders(places: jax.Array) -> jax.Array:
    """For each place, the number of one that stands for all that equal it."""
    numbers = jnp.arange(len(places), dtype=jnp.int32)
    *columns, order = lax.sort((*places.T, numbers), num_keys=places.shape[1])
    is_new = jnp.stack([column != jnp.roll(column, 1) for column in columns]).any(axis=0)
    starts = lax.associative_scan(jnp.maximum, jnp.where(is_new, numbers, 0))
    return jnp.zeros_like(numbers).at[order].set(order[starts], unique_indices=True)
