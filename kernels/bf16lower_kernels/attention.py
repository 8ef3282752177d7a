"""Fused attention: cuDNN's kernel, and JAX's Pallas kernel for the TPU.

Each takes queries, keys and values of [batch, length, heads, size]. Keys and values may have fewer
heads, each of which then serves a group of neighbouring query heads.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Order = tuple[tuple[int, ...], ...]  # An array's axes that make the batch, length, heads and size.
_TPU_BLOCKS = (512, 256, 128)


class Call(NamedTuple):
    """What a kernel is to compute."""

    kernel: str
    scale: float
    window: int | None  # A query sees this many keys, the last being its own. None for all keys.
    orders: tuple[Order, ...]  # Of the queries, the keys and the values.


def forward(q: jax.Array, k: jax.Array, v: jax.Array, *, call: Call) -> list[jax.Array]:
    """The output, with its axes as the queries have theirs."""
    return [_attention(call)(q, k, v)]


def forward_and_save(q: jax.Array, k: jax.Array, v: jax.Array, *, call: Call) -> list[jax.Array]:
    """The output, and then the arrays that `backward` needs."""
    out, pull_back = jax.vjp(_attention(call), q, k, v)
    return [out, *filter(_is_saved, jax.tree.leaves(pull_back))]


def backward(
    q: jax.Array, k: jax.Array, v: jax.Array, cotangent: jax.Array, *saved: jax.Array, call: Call
) -> list[jax.Array]:
    """The gradients of the queries, the keys and the values."""
    # This forward pass only lends its structure, and is never run.
    leaves, structure = jax.tree.flatten(jax.vjp(_attention(call), q, k, v)[1])
    given = iter(saved)
    pull_back = structure.unflatten([next(given) if _is_saved(x) else x for x in leaves])
    return list(pull_back(cotangent))


def cudnn(q: jax.Array, k: jax.Array, v: jax.Array, scale: float, window: int | None) -> jax.Array:
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        scale=scale,
        is_causal=window is not None,
        local_window_size=(window - 1, 0) if window and window < k.shape[1] else None,
        implementation="cudnn",
    )


def pallas(q: jax.Array, k: jax.Array, v: jax.Array, scale: float, window: int | None) -> jax.Array:
    """It has no window but the causal one."""
    from jax.experimental.pallas.ops.tpu import flash_attention as flash

    block = next(n for n in _TPU_BLOCKS if q.shape[1] % n == 0 and k.shape[1] % n == 0)
    sizes = flash.BlockSizes(block, block, block, 1, *[block] * 7)
    heads = (jnp.repeat(x, q.shape[2] // x.shape[2], 2).swapaxes(1, 2) for x in (q, k, v))
    out = flash.flash_attention(*heads, causal=bool(window), sm_scale=scale, block_sizes=sizes)
    return jnp.swapaxes(out, 1, 2)


KERNELS = {"cudnn": cudnn, "pallas": pallas}


def _attention(call: Call) -> Callable[..., jax.Array]:
    def attend(*qkv: jax.Array) -> jax.Array:
        arranged = (_arrange(x, order) for x, order in zip(qkv, call.orders, strict=True))
        q, k, v = arranged
        axes = _flat(call.orders[0])
        out = KERNELS[call.kernel](q, k, v, call.scale, call.window)
        out = out.reshape([qkv[0].shape[axis] for axis in axes])
        return out.transpose([axes.index(axis) for axis in range(len(axes))])

    return attend


def _arrange(x: jax.Array, order: Order) -> jax.Array:
    sizes = [math.prod(x.shape[axis] for axis in axes) for axes in order]
    return x.transpose(_flat(order)).reshape(sizes)


def _flat(order: Order) -> list[int]:
    return [axis for axes in order for axis in axes]


def _is_saved(leaf: Any) -> bool:
    """The others are constants, such as the empty arrays that stand for unused operands."""
    return jnp.ndim(leaf) >= 3
