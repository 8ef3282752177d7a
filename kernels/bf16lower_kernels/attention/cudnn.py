"""cuDNN's fused attention."""

import jax

from bf16lower_kernels.attention.call import FusedCall
from bf16lower_kernels.attention.plain import Segments, visible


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
    if segments is not None:
        seen = visible(q.shape[1], k.shape[1], window, segments)
        mask = seen | ~seen.any(-1, keepdims=True)  # A row with no key would give NaN gradients.
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        bias,
        mask,
        scale=scale,
        key_value_seq_lengths=lengths,
        is_causal=window is not None,
        local_window_size=(window - 1, 0) if window and window < k.shape[1] else None,
        implementation="cudnn",
    )


def known_fault(call: FusedCall, has_gradients: bool, version: int | None, capability: str) -> str:
    """From the makers' own list in cudnn-frontend, and its issues 628 and 1072."""
    keys = call.scores[call.score_order[3][0]]
    if call.form not in ("", "lengths") and has_gradients and keys % 128 == 64:
        return "cuDNN's gradient can be NaN with a mask and 64 keys more than a multiple of 128"
    if version in (91000, 91001):
        return "cuDNN 9.10.0 and 9.10.1 have known faults"
    if version == 91400 and call.window and call.window < keys:
        return "cuDNN 9.14.0 has a known fault with windows"
    if version and version < 91801 and capability.startswith("12."):
        return "cuDNN before 9.18.1 has known faults on this GPU"
    return ""
