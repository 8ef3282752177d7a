"""Attention with the masks of real batches: in two spellings, and as an expert has them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# It takes queries, keys and values, each token's segment (0 for padding) and the layer's bias.
Attend = Callable[..., jax.Array]
LOWEST = float(np.finfo(np.float32).min)


class Size(NamedTuple):
    layers: int = 4
    batch: int = 8
    length: int = 1024
    heads: int = 12
    head: int = 64


def _keys(ids: jax.Array) -> jax.Array:
    return ids[:, None, None] > 0


def _same(ids: jax.Array) -> jax.Array:
    return ids[:, None, :, None] == ids[:, None, None]


def _causal(ids: jax.Array) -> jax.Array:
    return jnp.tri(ids.shape[1], dtype=bool)


def _by_hand(logits: Callable[..., jax.Array]) -> Attend:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array, *others: jax.Array) -> jax.Array:
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits(scores, *others)), v)

    return attend


def _library(options: Callable[..., dict[str, Any]], **more: Any) -> Attend:
    return lambda q, k, v, *x: jax.nn.dot_product_attention(q, k, v, **options(*x), **more)


def _pallas(causal: bool, ids_of: Callable[[jax.Array], tuple[jax.Array, jax.Array]]) -> Attend:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array, ids: jax.Array, _: Any) -> jax.Array:
        from jax.experimental.pallas.ops.tpu import flash_attention as flash

        block = min(512, q.shape[1])
        return flash.flash_attention(  # type: ignore[no-any-return]
            *(x.swapaxes(1, 2) for x in (q, k, v)),
            segment_ids=flash.SegmentIds(*ids_of(ids)),
            causal=causal,
            sm_scale=q.shape[-1] ** -0.5,
            block_sizes=flash.BlockSizes(block, block, block, 1, *[block] * 7),
        ).swapaxes(1, 2)

    return attend


_OPTIONS: dict[str, Callable[..., dict[str, Any]]] = {
    "padded": lambda ids, _: {"key_value_seq_lengths": (ids > 0).sum(1, dtype="int32")},
    "padded and causal": lambda ids, _: {"mask": _keys(ids) & _causal(ids), "is_causal": True},
    "packed": lambda ids, _: {"mask": _same(ids), "is_causal": True},
    "biased": lambda _, bias: {"bias": bias[None]},
}
_LOGITS: dict[str, Callable[..., jax.Array]] = {
    "padded": lambda s, ids, _: s + jnp.where(_keys(ids), 0, LOWEST),
    "padded and causal": lambda s, ids, _: jnp.where(_keys(ids) & _causal(ids), s, -1e9),
    "packed": lambda s, ids, _: jnp.where(_causal(ids), jnp.where(_same(ids), s, LOWEST), LOWEST),
    "biased": lambda s, _, bias: s + bias,
}
SPELLINGS = {
    name: {"`jax.nn`": _library(options), "by hand": _by_hand(_LOGITS[name])}
    for name, options in _OPTIONS.items()
}
EXPERTS = {
    "gpu": {name: _library(options, implementation="cudnn") for name, options in _OPTIONS.items()},
    "tpu": {
        "padded": _pallas(False, lambda ids: (jnp.ones_like(ids), jnp.sign(ids))),
        "padded and causal": _pallas(True, lambda ids: (jnp.ones_like(ids), jnp.sign(ids))),
        "packed": _pallas(True, lambda ids: (ids, ids)),
    },
}


def loss_with(attend: Attend) -> Callable[..., jax.Array]:
    def loss(params: Any, x: jax.Array, ids: jax.Array) -> jax.Array:
        x = x.astype(params[0]["out"].dtype)
        for layer in params:
            normed = jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype)
            q, k, v = (jnp.einsum("btc,chd->bthd", normed, layer[name]) for name in "qkv")
            mixed = attend(q, k, v, ids, layer.get("bias"))
            x = x + jnp.einsum("bthd,hdc->btc", mixed, layer["out"])
        return jnp.square(x.astype(jnp.float32)).mean()

    return loss


def arguments(size: Size, has_bias: bool) -> tuple[Any, jax.Array, jax.Array]:
    width, keys = size.heads * size.head, iter(jax.random.split(jax.random.key(0), 99))
    shapes = dict.fromkeys("qkv", (width, size.heads, size.head))
    shapes["out"] = size.heads, size.head, width
    if has_bias:
        shapes["bias"] = size.heads, size.length, size.length
    params = [
        {name: jax.random.normal(next(keys), shape) / width**0.5 for name, shape in shapes.items()}
        for _ in range(size.layers)
    ]
    at, lengths = jnp.arange(size.length), jnp.linspace(size.length // 2, size.length, size.batch)
    ids = jnp.where(at < lengths[:, None], 1 + 3 * at // size.length, 0)
    return params, jax.random.normal(next(keys), (size.batch, size.length, width)), ids
