"""More models in plain JAX. As in `transformer`, each computes in the dtype of its parameters."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from transformer import Config, Params, attend, dense, layer_norm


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


def init_resnet(widths: Sequence[int], classes: int) -> Params:
    """A stem, then one residual block of each width. Each but the first halves the image."""
    rng = np.random.default_rng(0)

    def layer(size: int, fan_in: int, fan_out: int) -> Params:
        kernel = dense(rng, size * size * fan_in, fan_out).reshape(size, size, fan_in, fan_out)
        return {"kernel": kernel, "scale": jnp.ones(fan_out), "bias": jnp.zeros(fan_out)}

    blocks = [
        {"first": layer(3, a, b), "second": layer(3, b, b), "skip": layer(1, a, b)}
        for a, b in itertools.pairwise([widths[0], *widths])
    ]
    return {
        "stem": layer(3, 3, widths[0]),
        "blocks": blocks,
        "head": dense(rng, widths[-1], classes),
    }


def _conv_norm(params: Params, x: jax.Array, stride: int = 1) -> jax.Array:
    kernel = params["kernel"]
    padding = [(len(kernel) // 2,) * 2] * 2
    axes = ("NHWC", "HWIO", "NHWC")
    wide = lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=axes)
    wide = wide.astype(jnp.float32)
    centred = wide - wide.mean((0, 1, 2))
    normal = centred * lax.rsqrt(jnp.square(centred).mean((0, 1, 2)) + 1e-5)
    return normal.astype(x.dtype) * params["scale"] + params["bias"]


def resnet_loss(params: Params, images: jax.Array, labels: jax.Array) -> jax.Array:
    x = jax.nn.relu(_conv_norm(params["stem"], images.astype(params["head"].dtype)))
    for number, block in enumerate(params["blocks"]):
        stride = 2 if number else 1
        inner = _conv_norm(block["second"], jax.nn.relu(_conv_norm(block["first"], x, stride)))
        x = jax.nn.relu(inner + _conv_norm(block["skip"], x, stride))
    return classification_loss(x.mean((1, 2)) @ params["head"], labels)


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
