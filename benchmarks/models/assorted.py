"""More models in plain JAX. As in `transformer`, each computes in the dtype of its parameters."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from benchmarks.models.transformer import Config, Params, attend, dense, layer_norm


def classification_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    scores = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()


def init_mlp(widths: Sequence[int]) -> Params:
    rng = np.random.default_rng(0)
    return [
        {"w": dense(rng, *pair), "b": jnp.zeros(pair[1])} for pair in itertools.pairwise(widths)
    ]


def mlp_loss(params: Params, x: jax.Array, labels: jax.Array) -> jax.Array:
    x = x.astype(params[0]["w"].dtype)
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return classification_loss(x @ params[-1]["w"] + params[-1]["b"], labels)


def init_llama(config: Config) -> Params:
    """Each block's parameters are stacked along a leading axis."""
    rng, layers, width = np.random.default_rng(0), config.layers, config.width
    inner = width * 11 // 4
    blocks = {name: dense(rng, layers, width, width) for name in ("q", "k", "v", "out")}
    blocks |= {name: dense(rng, layers, width, inner) for name in ("gate", "up")}
    blocks |= {name: jnp.ones((layers, width)) for name in ("norm1", "norm2")}
    return {
        "embedding": jnp.asarray(rng.standard_normal((config.vocabulary, width), np.float32)),
        "blocks": blocks | {"down": dense(rng, layers, inner, width)},
        "norm": jnp.ones(width),
        "head": dense(rng, width, config.vocabulary),
    }


def rms_norm(scale: jax.Array, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    normal = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-5)
    return normal.astype(x.dtype) * scale


def llama_loss(params: Params, batch: jax.Array) -> jax.Array:
    @jax.checkpoint
    def block(x: jax.Array, p: Params) -> tuple[jax.Array, None]:
        h = rms_norm(p["norm1"], x)
        heads = ((h @ p[name]).reshape(*x.shape[:2], -1, Config.head_size) for name in "qkv")
        x += attend(*heads) @ p["out"]
        h = rms_norm(p["norm2"], x)
        return x + (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"], None

    x, _ = lax.scan(block, params["embedding"][batch[:, :-1]], params["blocks"])
    return classification_loss(rms_norm(params["norm"], x) @ params["head"], batch[:, 1:])


def init_cache(config: Config) -> Any:
    """Each block's keys and values so far, as [batch, heads, length, size]."""
    rng = np.random.default_rng(0)
    shape = (config.batch, config.width // config.head_size, config.length, config.head_size)
    return [
        [jnp.asarray(rng.standard_normal(shape, np.float32)) for _ in "kv"]
        for _ in range(config.layers)
    ]


def decode(cache: Any, params: Params, token: jax.Array, position: jax.Array) -> tuple[Any, Any]:
    """One step of `transformer`'s generation: the next cache, and the next token's logits."""
    x, written = params["embedding"][token], []
    for block, (keys, values) in zip(params["blocks"], cache, strict=True):
        qkv = layer_norm(block["norm1"], x) @ block["qkv"]
        q, k, v = (part.reshape(*keys.shape[:2], 1, -1) for part in jnp.split(qkv, 3, -1))
        keys = lax.dynamic_update_slice_in_dim(keys, k, position, 2)
        values = lax.dynamic_update_slice_in_dim(values, v, position, 2)
        scores = jnp.einsum("bhqd,bhkd->bhqk", q, keys).astype(jnp.float32) * q.shape[-1] ** -0.5
        weights = jax.nn.softmax(jnp.where(jnp.arange(keys.shape[2]) <= position, scores, -1e30))
        mixed = jnp.einsum("bhqk,bhkd->bhqd", weights.astype(v.dtype), values)
        x += mixed.reshape(x.shape) @ block["out"]
        x += jax.nn.gelu(layer_norm(block["norm2"], x) @ block["up"]) @ block["down"]
        written.append([keys, values])
    return written, layer_norm(params["norm"], x) @ params["head"]
