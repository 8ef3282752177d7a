"""GPT-2, at the sizes that people train: in plain f32, in bf16 by hand, and as an expert writes it.

Each way is a loss, `loss(params, tokens)`, for `transformer.train_step`.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.models.deep_networks import Wrap, as_written
from benchmarks.models.transformer import Config, Loss, Params, by_hand, layer_norm

GPT2_SMALL = Config(layers=12, width=768, vocabulary=50257, batch=8, length=1024)
Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # [batch, length, heads, size]


def init(config: Config, seed: int = 0) -> Params:
    keys, width = iter(jax.random.split(jax.random.key(seed), 4 * config.layers + 2)), config.width

    def table(*shape: int) -> jax.Array:
        return 0.02 * jax.random.normal(next(keys), shape)

    def dense(rows: int, columns: int) -> Params:
        return {"w": table(rows, columns), "b": jnp.zeros(columns)}

    def norm() -> Params:
        return {"scale": jnp.ones(width), "bias": jnp.zeros(width)}

    def block() -> Params:
        return {
            "norm1": norm(),
            "qkv": dense(width, 3 * width),
            "out": dense(width, width),
            "norm2": norm(),
            "up": dense(width, 4 * width),
            "down": dense(4 * width, width),
        }

    return {
        "words": table(config.vocabulary, width),
        "positions": table(config.length, width),
        "blocks": [block() for _ in range(config.layers)],
        "norm": norm(),
    }


def plain_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) / np.sqrt(q.shape[-1]).item()
    weights = jax.nn.softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -1e30))
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


def _cudnn_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")


def _pallas_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import flash_attention as flash

    block = min(512, q.shape[1])
    blocks = flash.BlockSizes(block, block, block, 1, *[block] * 7)
    heads = (x.swapaxes(1, 2) for x in (q, k, v))
    scale = q.shape[-1] ** -0.5
    return flash.flash_attention(*heads, causal=True, sm_scale=scale, block_sizes=blocks).swapaxes(
        1, 2
    )


def loss(
    params: Params, tokens: jax.Array, attend: Attend = plain_attention, wrap: Wrap = as_written
) -> jax.Array:
    def dense(layer: Params, x: jax.Array) -> jax.Array:
        return x @ layer["w"] + layer["b"]

    def layer(x: jax.Array, block: Params) -> jax.Array:
        qkv = jnp.split(dense(block["qkv"], layer_norm(block["norm1"], x)), 3, -1)
        mixed = attend(*(part.reshape(*x.shape[:2], -1, Config.head_size) for part in qkv))
        x += dense(block["out"], mixed.reshape(x.shape))
        hidden = jax.nn.gelu(dense(block["up"], layer_norm(block["norm2"], x)))
        return x + dense(block["down"], hidden)

    x = params["words"][tokens[:, :-1]] + params["positions"]
    x = functools.reduce(wrap(layer), params["blocks"], x)
    logits = (layer_norm(params["norm"], x) @ params["words"].T).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def expert_loss(platform: str, wrap: Wrap = as_written) -> Loss:
    """bf16 by hand, with the fused attention of "gpu" or "tpu". A CPU has none."""
    attend = {"gpu": _cudnn_attention, "tpu": _pallas_attention}.get(platform, plain_attention)
    return by_hand(functools.partial(loss, attend=attend, wrap=wrap))
