"""What a fused kernel computes, in ordinary ops."""

import jax
import jax.numpy as jnp

Segments = tuple[jax.Array, jax.Array]  # The ids of [batch, queries] and of [batch, keys].


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scale: float,
    window: int | None,
    lengths: jax.Array | None = None,
    segments: Segments | None = None,
    mask: jax.Array | None = None,
    bias: jax.Array | None = None,
) -> jax.Array:
    """`mask` and `bias` are of [batch or 1, heads or 1, queries, keys], and leave each query a key.
    One that `segments` leaves none may give any finite values. `lengths` counts each sequence's
    keys, and the gradient of those after them may be anything."""
    seen = visible(q.shape[1], k.shape[1], window, segments) & (True if mask is None else mask)
    wide_q, wide_k, wide_v = (x.astype(jnp.float32) for x in (q, k, v))
    out = jax.nn.dot_product_attention(
        wide_q, wide_k, wide_v, bias, seen, scale=scale, key_value_seq_lengths=lengths
    )
    return out.astype(q.dtype)


def visible(queries: int, keys: int, window: int | None, segments: Segments | None) -> jax.Array:
    """As a mask."""
    apart = jnp.arange(queries, dtype=jnp.int32)[:, None] - jnp.arange(keys, dtype=jnp.int32)
    seen = ((apart >= 0) & (apart < window) if window else jnp.ones_like(apart, bool))[None, None]
    if segments is None:
        return seen
    return seen & (segments[0][:, None, :, None] == segments[1][:, None, None])
