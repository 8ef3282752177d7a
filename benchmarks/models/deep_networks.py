"""Networks whose activations fill the memory. Each is written once, in plain f32.

A loss takes `wrap`, which is applied to each block: the expert passes `jax.checkpoint`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.models import transformer
from benchmarks.models.transformer import Config, Params, dense, layer_norm

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
DECODER = Config(layers=12, width=256, batch=16, length=512)


def as_written(block: Callable[..., Any]) -> Callable[..., Any]:
    return block


@dataclass(frozen=True)
class Network:
    """A loss, and the arguments to take its gradient at."""

    loss: Callable[..., jax.Array]  # Of the arguments, and `wrap`.
    arguments: tuple[Any, ...]

    def gradient(self) -> Callable[..., Any]:
        return jax.grad(functools.partial(self.loss, wrap=as_written))

    def expert_gradient(self, wrap: Wrap = jax.checkpoint) -> Callable[..., Any]:
        return jax.grad(transformer.by_hand(functools.partial(self.loss, wrap=wrap)))


def _entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    wide = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(wide, labels).mean()


def _decoder_block(x: jax.Array, block: Params) -> jax.Array:
    qkv = jnp.split(layer_norm(block["norm1"], x) @ block["qkv"], 3, -1)
    heads = (part.reshape(*x.shape[:2], -1, Config.head_size) for part in qkv)
    x += transformer.attend(*heads) @ block["out"]
    return x + jax.nn.gelu(layer_norm(block["norm2"], x) @ block["up"]) @ block["down"]


def _decoder_loss(params: Params, tokens: jax.Array, wrap: Wrap) -> jax.Array:
    x, blocks, block = params["embedding"][tokens[:, :-1]], params["blocks"], wrap(_decoder_block)
    if isinstance(blocks, list):
        x = functools.reduce(block, blocks, x)
    else:
        x, _ = jax.lax.scan(lambda x, weights: (block(x, weights), None), x, blocks)
    return _entropy(layer_norm(params["norm"], x) @ params["head"], tokens[:, 1:])


def decoder(config: Config = DECODER, is_scanned: bool = False) -> Network:
    params = transformer.init(config)
    if is_scanned:
        params["blocks"] = jax.tree.map(lambda *rows: jnp.stack(rows), *params["blocks"])
    return Network(_decoder_loss, (params, transformer.tokens(config)))


def _convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)


def _residual_block(x: jax.Array, block: Params) -> jax.Array:
    hidden = _convolve(jax.nn.relu(layer_norm(block["norm1"], x)), block["first"])
    return x + _convolve(jax.nn.relu(layer_norm(block["norm2"], hidden)), block["second"])


def _convnet_loss(params: Params, images: jax.Array, labels: jax.Array, wrap: Wrap) -> jax.Array:
    x = functools.reduce(wrap(_residual_block), params["blocks"], _convolve(images, params["stem"]))
    return _entropy(x.mean((1, 2)) @ params["head"], labels)


def convnet(blocks: int = 12, width: int = 64, batch: int = 32, side: int = 32) -> Network:
    rng = np.random.default_rng(0)

    def block() -> Params:
        norms = {f"norm{n}": {"scale": jnp.ones(width), "bias": jnp.zeros(width)} for n in (1, 2)}
        return norms | {name: dense(rng, 3, 3, width, width) / 3 for name in ("first", "second")}

    params = {
        "stem": dense(rng, 3, 3, 3, width) / 3,
        "blocks": [block() for _ in range(blocks)],
        "head": dense(rng, width, 10),
    }
    images = jnp.asarray(rng.standard_normal((batch, side, side, 3), np.float32))
    return Network(_convnet_loss, (params, images, jnp.arange(batch) % 10))


def _recurrence_loss(params: Params, inputs: jax.Array, labels: jax.Array, wrap: Wrap) -> jax.Array:
    def cell(state: jax.Array, x: jax.Array) -> jax.Array:
        gates = jax.nn.sigmoid(jnp.concatenate([x, state], -1) @ params["gates"])
        reset, update = jnp.split(gates, 2, -1)
        candidate = jnp.tanh(jnp.concatenate([x, reset * state], -1) @ params["candidate"])
        return (1 - update) * state + update * candidate

    first = jnp.zeros((inputs.shape[1], len(params["head"])), inputs.dtype)
    last, _ = jax.lax.scan(lambda state, x: (wrap(cell)(state, x), None), first, inputs)
    return _entropy(last @ params["head"], labels)


def recurrence(steps: int = 256, width: int = 512, batch: int = 64) -> Network:
    rng, features = np.random.default_rng(0), width // 4
    params = {
        "gates": dense(rng, features + width, 2 * width),
        "candidate": dense(rng, features + width, width),
        "head": dense(rng, width, 10),
    }
    inputs = jnp.asarray(rng.standard_normal((steps, batch, features), np.float32))
    return Network(_recurrence_loss, (params, inputs, jnp.arange(batch) % 10))


NETWORKS: dict[str, Callable[[], Network]] = {
    "decoder": decoder,
    "decoder-scan": functools.partial(decoder, is_scanned=True),
    "convnet": convnet,
    "recurrence": recurrence,
}
