"""The gradient of a causal decoder on a long sequence: speed and temporary memory, against f32.

    python -m benchmarks.speed.attention [SPELLING ...] [--length 2048] [--rounds 5] [--no-torch]

PyTorch's autocast, with its fused attention, joins in where it is installed.
"""

import argparse
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import tables
from benchmarks.harness.timing import race, relative_error
from bf16lower import Policy, precision_lower

LAYERS, WIDTH, HEAD_SIZE = 3, 256, 64
Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
Params = list[dict[str, Any]]


def with_einsum(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * HEAD_SIZE**-0.5
    scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def with_jax_nn(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def with_added_mask(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    at = jnp.arange(q.shape[2])
    scores = (q * HEAD_SIZE**-0.5) @ k.mT - 1e9 * (at[:, None] < at)
    terms = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    return ((terms / terms.sum(-1, keepdims=True)) @ v).swapaxes(1, 2)


# How attention is written, and whether `scan` runs the layers.
SPELLINGS: dict[str, tuple[Attend, bool]] = {
    "einsum": (with_einsum, False),
    "jax.nn": (with_jax_nn, False),
    "added-mask": (with_added_mask, False),
    "scan": (with_einsum, True),
}


def initial_params() -> Params:
    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    random = np.random.default_rng(0)
    return [
        {
            name: random.normal(0, (m * WIDTH) ** -0.5, (m * WIDTH, n * WIDTH)).astype("float32")
            for name, (m, n) in shapes.items()
        }
        for _ in range(LAYERS)
    ]


def gradient(attend: Attend, scans: bool) -> Callable[[Any, jax.Array], Any]:
    def layer(x: jax.Array, p: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        qkv = jnp.split(jax.nn.standardize(x) @ p["qkv"], 3, -1)
        mixed = attend(*(part.reshape(*x.shape[:2], -1, HEAD_SIZE) for part in qkv))
        x = x + mixed.reshape(x.shape) @ p["out"]
        return x + jax.nn.gelu(jax.nn.standardize(x) @ p["up"]) @ p["down"], None

    def loss(params: Any, x: jax.Array) -> jax.Array:
        if scans:
            return jnp.square(jax.lax.scan(layer, x, params)[0]).mean()
        for p in params:
            x, _ = layer(x, p)
        return jnp.square(x).mean()

    return jax.grad(loss)


def torch_gradient(params: Params, inputs: np.ndarray, autocasts: bool) -> Callable[[], Any]:
    import torch
    from torch.nn import functional as F

    leaves = jax.tree.map(lambda array: torch.tensor(array, requires_grad=True), params)

    def call() -> Any:
        x = torch.from_numpy(inputs)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocasts):
            for p in leaves:
                qkv = (F.layer_norm(x, (WIDTH,)) @ p["qkv"]).chunk(3, -1)
                heads = (part.unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for part in qkv)
                mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
                x = x + mixed.transpose(1, 2).flatten(2) @ p["out"]
                inner = F.layer_norm(x, (WIDTH,)) @ p["up"]
                x = x + F.gelu(inner, approximate="tanh") @ p["down"]
        return torch.autograd.grad(x.square().mean(), jax.tree.leaves(leaves))

    return call


def temporary_mib(compiled: Any) -> float:
    return float(compiled.memory_analysis().temp_size_in_bytes / 2**20)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("spellings", nargs="*", metavar="SPELLING", help=", ".join(SPELLINGS))
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-torch", action="store_true")
    options = parser.parse_args(argv)
    if unknown := set(options.spellings) - set(SPELLINGS):
        parser.error(f"there is no spelling {min(unknown)!r}; use {', '.join(SPELLINGS)}")
    names, params = options.spellings or list(SPELLINGS), initial_params()
    x = np.random.default_rng(1).standard_normal((1, options.length, WIDTH), np.float32)
    doubled = jax.ShapeDtypeStruct((1, 2 * options.length, WIDTH), np.float32)

    contestants: dict[str, Callable[[], Any]] = {}
    figures = {}
    for name in names:
        attend, scans = SPELLINGS[name]
        given = jax.tree.map(lambda *layers: np.stack(layers), *params) if scans else params
        args, fun = jax.device_put((given, x)), gradient(attend, scans)
        lowered = precision_lower(fun, Policy(check="off"))  # The check costs only a first call.
        plain, ours = (jitted.lower(*args).compile() for jitted in (jax.jit(fun), lowered))
        contestants[f"f32 {name}"] = lambda run=plain, args=args: run(*args)
        contestants[name] = lambda run=ours, args=args: run(*args)
        before, after = temporary_mib(plain), temporary_mib(ours)
        longer = temporary_mib(lowered.lower(args[0], doubled).compile())
        figures[name] = [
            f"{before:.0f} → {after:.0f} MiB ({after / before:.2f}×)",
            f"{longer / after:.2f}×",
            f"{relative_error(ours(*args), plain(*args)):.1e}",
        ]
    rivals = {}
    if not options.no_torch and importlib.util.find_spec("torch"):
        rivals = {
            "PyTorch f32": torch_gradient(params, x, autocasts=False),
            "PyTorch autocast": torch_gradient(params, x, autocasts=True),
        }
        for rival in rivals.values():
            rival()
    timings = race(contestants | rivals, rounds=options.rounds, warmup=0)

    rows = [["", "f32", "time", "speed", "temporary memory", "at twice the length", "error"]]
    for name in [*names, *rivals]:
        baseline = timings[f"f32 {name if name in names else names[0]}"]
        speed = f"{timings[name].speedup_over(baseline):.2f}×"
        rows.append([name, str(baseline), str(timings[name]), speed, *figures.get(name, "---")])
    tables.show(rows, f"length {options.length:,}")


if __name__ == "__main__":
    main()
