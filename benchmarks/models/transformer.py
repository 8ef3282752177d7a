"""A GPT-style language model, in plain JAX.

It computes in the dtype of its parameters, with statistics, softmax and the loss in f32. So casting
the parameters, as `by_hand` does, gives the mixed precision that a careful person would write.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Params = Any
Loss = Callable[..., Any]


@dataclass(frozen=True)
class Config:
    """The sizes of the model and of its batch."""

    layers: int = 4
    width: int = 512
    vocabulary: int = 4096
    batch: int = 8
    length: int = 128
    head_size: int = 64


def dense(rng: np.random.Generator, *shape: int) -> jax.Array:
    return jnp.asarray(rng.standard_normal(shape, np.float32) * shape[-2] ** -0.5)


def init(config: Config, seed: int = 0) -> Params:
    rng, width = np.random.default_rng(seed), config.width

    def norm() -> Params:
        return {"scale": jnp.ones(width), "bias": jnp.zeros(width)}

    def block() -> Params:
        return {
            "norm1": norm(),
            "qkv": dense(rng, width, 3 * width),
            "out": dense(rng, width, width),
            "norm2": norm(),
            "up": dense(rng, width, 4 * width),
            "down": dense(rng, 4 * width, width),
        }

    return {
        "embedding": jnp.asarray(rng.standard_normal((config.vocabulary, width), np.float32)),
        "blocks": [block() for _ in range(config.layers)],
        "norm": norm(),
        "head": dense(rng, width, config.vocabulary),
    }


def tokens(config: Config, seed: int = 0) -> jax.Array:
    """A batch, with one more column for the last label."""
    shape = (config.batch, config.length + 1)
    return jnp.asarray(np.random.default_rng(seed).integers(config.vocabulary, size=shape), "int32")


def layer_norm(params: Params, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    centred = wide - wide.mean(-1, keepdims=True)
    normal = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)
    return normal.astype(x.dtype) * params["scale"] + params["bias"]


def rotate(x: jax.Array) -> jax.Array:
    """Rotary positions, for [batch, length, heads, size]."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", rotate(q), rotate(k)).astype(jnp.float32)
    causal = jnp.tri(q.shape[1], dtype=bool)
    weights = jax.nn.softmax(jnp.where(causal, scores * q.shape[-1] ** -0.5, -1e30))
    mixed = jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)
    return mixed.reshape(*mixed.shape[:2], -1)


def logits(params: Params, inputs: jax.Array, head_size: int = Config.head_size) -> jax.Array:
    x = params["embedding"][inputs]
    for number, block in enumerate(params["blocks"]):
        with jax.named_scope(f"block{number}"):
            qkv = layer_norm(block["norm1"], x) @ block["qkv"]
            heads = (part.reshape(*x.shape[:2], -1, head_size) for part in jnp.split(qkv, 3, -1))
            x += attend(*heads) @ block["out"]
            x += jax.nn.gelu(layer_norm(block["norm2"], x) @ block["up"]) @ block["down"]
    with jax.named_scope("head"):
        return layer_norm(params["norm"], x) @ params["head"]


def loss(params: Params, batch: jax.Array) -> jax.Array:
    scores = logits(params, batch[:, :-1]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(scores, batch[:, 1:]).mean()


def by_hand(fun: Loss) -> Loss:
    """`fun`, on a bf16 copy of its float arguments."""

    def narrow(leaf: jax.Array) -> jax.Array:
        return leaf.astype(jnp.bfloat16) if leaf.dtype == jnp.float32 else leaf

    return lambda *args: fun(*jax.tree.map(narrow, args))


OPTIMIZER = optax.adamw(1e-4)


def train_step(loss: Loss = loss) -> Callable[..., Any]:
    """`step(params, opt_state, *batch)` gives the next two, and the loss."""

    def step(params: Params, opt_state: Any, *batch: Any) -> tuple[Params, Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(params, *batch)
        updates, opt_state = OPTIMIZER.update(gradients, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, value

    return step
