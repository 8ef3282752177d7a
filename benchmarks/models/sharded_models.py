"""A small transformer's gradient under each kind of parallelism, and the bytes that it sends."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.harness.compiled_hlo import group_size

Params = dict[str, Any]
LAYOUTS = ("shard_map data", "automatic data", "FSDP", "data × tensor", "FSDP × tensor")

_COLLECTIVE = re.compile(
    r"= (\(.*?\)|\S+) (all-reduce|reduce-scatter|all-gather|all-to-all|collective-permute)\((.*)"
)


def wire_bytes(hlo: str) -> Counter[str]:
    """The bytes that one device sends in a compiled module, by element type.

    An all-reduce counts as a ring. An op in a loop counts once.
    """
    sent: Counter[str] = Counter()
    for result, op, rest in _COLLECTIVE.findall(hlo):
        devices = 1 if op == "collective-permute" else group_size(rest)
        share = {
            "all-reduce": 2 * (devices - 1) / devices,
            "reduce-scatter": devices - 1,
            "collective-permute": 1,
        }.get(op, (devices - 1) / devices)
        for dtype, bits, shape in re.findall(r"(pred|[a-z]+(\d+))\[([\d,]*)\]", result):
            elements = math.prod(int(size) for size in shape.split(",") if size)
            sent[dtype] += round(elements * int(bits or 8) / 8 * share)
    return sent


def initial_params(layers: int, width: int, vocabulary: int, length: int) -> Params:
    random = np.random.default_rng(0)

    def weights(rows: int, columns: int) -> np.ndarray:
        return (random.normal(size=(rows, columns)) / math.sqrt(rows)).astype(np.float32)

    def layer() -> Params:
        square = {name: weights(width, width) for name in ("query", "key", "value", "out")}
        wide = {"up": weights(width, 4 * width), "down": weights(4 * width, width)}
        return square | wide | {"gain": np.ones(width, np.float32)}

    tables = {"embed": weights(vocabulary, width), "position": weights(length, width)}
    return tables | {"layers": [layer() for _ in range(layers)]}


def loss(params: Params, tokens: jax.Array, heads: int = 4) -> jax.Array:
    def normed(x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)

    x = params["embed"][tokens] + params["position"]
    for layer in params["layers"]:
        h = normed(x) * layer["gain"]
        q, k, v = (
            (h @ layer[name]).reshape(*tokens.shape, heads, -1)
            for name in ("query", "key", "value")
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
        attention = jax.nn.softmax(jnp.where(np.tri(tokens.shape[1], dtype=bool), scores, -1e9))
        x += jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(normed(x) @ layer["up"]) @ layer["down"]
    log_probabilities = jax.nn.log_softmax(normed(x) @ params["embed"].T)
    following = jnp.roll(tokens, -1, axis=1)[..., None]
    return -jnp.take_along_axis(log_probabilities, following, axis=-1).mean()


@dataclass(frozen=True)
class ShardedModel:
    """A gradient function, and arguments that are laid out for it."""

    gradient: Callable[[Params, jax.Array], Params]
    params: Params
    tokens: jax.Array


def sharded_model(
    layout: str,
    *,
    layers: int = 2,
    width: int = 256,
    vocabulary: int = 512,
    batch: int = 32,
    length: int = 32,
) -> ShardedModel:
    """One of `LAYOUTS`, over all the devices."""
    tensor = 2 if "tensor" in layout else 1
    shape = (jax.device_count() // tensor, tensor)
    mesh = jax.make_mesh(shape, ("data", "tensor"), (AxisType.Auto,) * 2)
    fsdp = "data" if "FSDP" in layout else None

    def placed(path: Any, leaf: np.ndarray) -> jax.Array:
        is_by_rows = path[-1].key in ("out", "down", "embed")
        spec = P("tensor", fsdp) if is_by_rows else P(fsdp, "tensor")
        is_split = leaf.ndim == 2 and path[-1].key != "position"
        return jax.device_put(leaf, NamedSharding(mesh, spec if is_split else P()))

    params = jax.tree.map_with_path(placed, initial_params(layers, width, vocabulary, length))
    tokens = np.random.default_rng(1).integers(vocabulary, size=(batch, length), dtype=np.int32)

    def by_hand(params: Params, tokens: jax.Array) -> Params:
        return jax.grad(lambda p: jax.lax.pmean(loss(p, tokens), "data"))(params)

    def automatic(current: Params, tokens: jax.Array) -> Params:
        shardings = jax.tree.map(lambda leaf: leaf.sharding, params)
        return jax.lax.with_sharding_constraint(jax.grad(loss)(current, tokens), shardings)

    gradient: Callable[..., Params] = automatic
    if "shard_map" in layout:
        gradient = jax.shard_map(by_hand, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    return ShardedModel(gradient, params, jax.device_put(tokens, NamedSharding(mesh, P("data"))))
