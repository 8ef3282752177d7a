"""Flash attention, forward and backward, with an f32 softmax between products of tiles.

A tile's scores are [keys, queries], so a query has a lane to itself and no sum crosses lanes. A
task packs one head's arrays into its thread's own scratch space, where they stay in the cache.
"""

import functools
from typing import Any

import jax

from bf16lower_kernels.attention.plain import Segments
from bf16lower_kernels.native.attention.backward import backward
from bf16lower_kernels.native.attention.forward import forward
from bf16lower_kernels.native.attention.tiles import Settings
from bf16lower_kernels.native.instructions import InstructionSet


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scale: float,
    window: int | None,
    segments: Segments | None = None,
    mask: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    instructions: InstructionSet,
    has_bias_gradient: bool = True,
) -> jax.Array:
    """As `plain.attend`."""
    settings = Settings(scale, window or 0, instructions, has_bias_gradient)
    return _attend(settings, q, k, v, segments, bias if mask is None else mask)  # type: ignore[no-any-return]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: Settings, q: Any, k: Any, v: Any, segments: Any, bias: Any) -> jax.Array:
    return forward(settings, q, k, v, segments, bias)[0]


def _attend_and_save(settings: Settings, *arrays: Any) -> tuple[jax.Array, Any]:
    out, statistics = forward(settings, *arrays)
    return out, (*arrays, out, statistics)


_attend.defvjp(_attend_and_save, backward)
