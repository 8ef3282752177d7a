"""Convolutional networks in plain JAX. Each computes in the dtype of its parameters."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.models.assorted import classification_loss
from benchmarks.models.transformer import Params, dense


def _kernel(rng: np.random.Generator, *shape: int) -> jax.Array:
    return dense(rng, math.prod(shape[:-1]), shape[-1]).reshape(shape)


def _with_norm(rng: np.random.Generator, *shape: int) -> Params:
    return _with_bias(rng, *shape) | {"scale": jnp.ones(shape[-1])}


def _with_bias(rng: np.random.Generator, *shape: int) -> Params:
    return {"kernel": _kernel(rng, *shape), "bias": jnp.zeros(shape[-1])}


def _conv(
    kernel: jax.Array, x: jax.Array, stride: int = 1, dilation: int = 1, axis: int = -1
) -> jax.Array:
    """The channels are at `axis`. A kernel that reads fewer than all of them is grouped."""
    space = "DHW"[5 - x.ndim :]
    layout = f"N{space}C" if axis == -1 else f"NC{space}"
    return lax.conv_general_dilated(
        x,
        kernel,
        [stride] * len(space),
        [(len(kernel) // 2 * dilation,) * 2] * len(space),
        rhs_dilation=[dilation] * len(space),
        dimension_numbers=(layout, f"{space}IO", layout),
        feature_group_count=x.shape[axis] // kernel.shape[-2],
    )


def _conv_bias(params: Params, x: jax.Array, dilation: int = 1) -> jax.Array:
    return _conv(params["kernel"], x, dilation=dilation) + params["bias"]


def _conv_norm(params: Params, x: jax.Array, stride: int = 1, axis: int = -1) -> jax.Array:
    wide = _conv(params["kernel"], x, stride, axis=axis).astype(jnp.float32)
    others = tuple(np.delete(range(x.ndim), axis).tolist())
    centred = wide - wide.mean(others, keepdims=True)
    normal = centred * lax.rsqrt(jnp.square(centred).mean(others, keepdims=True) + 1e-5)
    scale, bias = (jnp.expand_dims(params[name], others) for name in ("scale", "bias"))
    return normal.astype(x.dtype) * scale + bias


def init_resnet(widths: Sequence[int], classes: int) -> Params:
    """A stem, then one residual block of each width. Each but the first halves the image."""
    rng = np.random.default_rng(0)
    blocks = [
        {
            "first": _with_norm(rng, 3, 3, a, b),
            "second": _with_norm(rng, 3, 3, b, b),
            "skip": _with_norm(rng, 1, 1, a, b),
        }
        for a, b in itertools.pairwise([widths[0], *widths])
    ]
    stem = _with_norm(rng, 3, 3, 3, widths[0])
    return {"stem": stem, "blocks": blocks, "head": dense(rng, widths[-1], classes)}


def resnet_loss(params: Params, images: jax.Array, labels: jax.Array, axis: int = -1) -> Any:
    x = jax.nn.relu(_conv_norm(params["stem"], images.astype(params["head"].dtype), axis=axis))
    for number, block in enumerate(params["blocks"]):
        stride = 2 if number else 1
        inner = jax.nn.relu(_conv_norm(block["first"], x, stride, axis))
        inner = _conv_norm(block["second"], inner, axis=axis)
        x = jax.nn.relu(inner + _conv_norm(block["skip"], x, stride, axis))
    return classification_loss(x.mean((1, 2) if axis == -1 else (2, 3)) @ params["head"], labels)


def channels_first_resnet_loss(params: Params, images: jax.Array, labels: jax.Array) -> Any:
    return resnet_loss(params, images, labels, axis=1)


def init_unet(widths: Sequence[int], classes: int) -> Params:
    rng = np.random.default_rng(0)

    def pair(a: int, b: int) -> Params:
        return [_with_bias(rng, 3, 3, a, b), _with_bias(rng, 3, 3, b, b)]

    return {
        "down": [pair(a, b) for a, b in itertools.pairwise([3, *widths])],
        "up": [
            {"grow": _with_bias(rng, 2, 2, a, b), "pair": pair(2 * b, b)}
            for a, b in itertools.pairwise(widths[::-1])
        ],
        "head": _with_bias(rng, 1, 1, widths[0], classes),
    }


def unet_loss(params: Params, images: jax.Array, labels: jax.Array) -> jax.Array:
    def pair(layers: Params, x: jax.Array) -> jax.Array:
        return jax.nn.relu(_conv_bias(layers[1], jax.nn.relu(_conv_bias(layers[0], x))))

    x, skips = images.astype(params["head"]["bias"].dtype), []
    for layers in params["down"][:-1]:
        skips.append(pair(layers, x))
        x = lax.reduce_window(skips[-1], -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    x = pair(params["down"][-1], x)
    for level in params["up"]:
        x = lax.conv_transpose(x, level["grow"]["kernel"], (2, 2), "SAME") + level["grow"]["bias"]
        x = pair(level["pair"], jnp.concatenate([skips.pop(), x], -1))
    return classification_loss(_conv_bias(params["head"], x), labels)


def init_resnet_3d(width: int, blocks: int, classes: int) -> Params:
    rng = np.random.default_rng(0)
    return {
        "stem": _with_norm(rng, 3, 3, 3, 1, width),
        "blocks": [[_with_norm(rng, 3, 3, 3, width, width) for _ in "ab"] for _ in range(blocks)],
        "head": _with_bias(rng, 1, 1, 1, width, classes),
    }


def resnet_3d_loss(params: Params, volumes: jax.Array, labels: jax.Array) -> jax.Array:
    x = jax.nn.relu(_conv_norm(params["stem"], volumes.astype(params["head"]["bias"].dtype)))
    for first, second in params["blocks"]:
        x = jax.nn.relu(x + _conv_norm(second, jax.nn.relu(_conv_norm(first, x))))
    return classification_loss(_conv_bias(params["head"], x), labels)


def init_dilated(width: int, layers: int, classes: int) -> Params:
    rng = np.random.default_rng(0)
    return {
        "stem": _with_bias(rng, 3, 1, width),
        "layers": [
            {"wide": _with_bias(rng, 3, width, width), "mix": _with_bias(rng, 1, width, width)}
            for _ in range(layers)
        ],
        "head": dense(rng, width, classes),
    }


def dilated_loss(params: Params, signals: jax.Array, labels: jax.Array) -> jax.Array:
    x = _conv_bias(params["stem"], signals.astype(params["head"].dtype))
    for number, layer in enumerate(params["layers"]):
        x += _conv_bias(layer["mix"], jax.nn.relu(_conv_bias(layer["wide"], x, 2**number)))
    return classification_loss(x.mean(1) @ params["head"], labels)


def init_depthwise(widths: Sequence[int], classes: int) -> Params:
    """Inverted residuals. A block that widens also halves the image."""
    rng = np.random.default_rng(0)
    blocks = [
        {
            "expand": _with_norm(rng, 1, 1, a, 4 * a),
            "depthwise": _with_norm(rng, 5, 5, 1, 4 * a),
            "project": _with_norm(rng, 1, 1, 4 * a, b),
        }
        for a, b in itertools.pairwise(widths)
    ]
    stem = _with_norm(rng, 3, 3, 3, widths[0])
    return {"stem": stem, "blocks": blocks, "head": dense(rng, widths[-1], classes)}


def depthwise_loss(params: Params, images: jax.Array, labels: jax.Array) -> jax.Array:
    x = jax.nn.silu(_conv_norm(params["stem"], images.astype(params["head"].dtype)))
    for block in params["blocks"]:
        keeps_width = block["project"]["bias"].size == x.shape[-1]
        inner = jax.nn.silu(_conv_norm(block["expand"], x))
        inner = jax.nn.silu(_conv_norm(block["depthwise"], inner, 1 if keeps_width else 2))
        inner = _conv_norm(block["project"], inner)
        x = x + inner if keeps_width else inner
    return classification_loss(x.mean((1, 2)) @ params["head"], labels)
