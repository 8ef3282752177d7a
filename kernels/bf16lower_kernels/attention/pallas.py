"""JAX's flash attention for the TPU."""

import jax
import jax.numpy as jnp

from bf16lower_kernels.attention.plain import Segments

_BLOCKS = (512, 256, 128)
_HIDDEN = -(2.0**40)


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scale: float,
    window: int | None,
    segments: Segments | None = None,
    mask: jax.Array | None = None,
    bias: jax.Array | None = None,
) -> jax.Array:
    """Call the kernel. Its only window is the causal one, and a bias must not be broadcast."""
    from jax.experimental.pallas.ops.tpu import flash_attention as flash

    block = next(n for n in _BLOCKS if q.shape[1] % n == 0 and k.shape[1] % n == 0)
    sizes = flash.BlockSizes(block, block, block, 1, *[block] * 7)
    q, k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2).swapaxes(1, 2) for x in (q, k, v))
    if mask is not None:
        bias = jnp.where(mask, 0, _HIDDEN)
    if bias is not None:  # The kernel scales it with the scores.
        bias = (bias.astype(jnp.float32) / scale).astype(q.dtype)
        bias = jnp.broadcast_to(bias, (*q.shape[:3], k.shape[2]))
    ids = segments and flash.SegmentIds(*segments)
    out = flash.flash_attention(
        q, k, v, bias, ids, causal=bool(window), sm_scale=scale, block_sizes=sizes
    )
    return jnp.swapaxes(out, 1, 2)
