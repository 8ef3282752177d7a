"""Time and temporary memory of the fused cross-entropies beside optax's, value and gradient."""

import argparse
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from optax import softmax_cross_entropy_with_integer_labels as optax_loss

from benchmarks.harness import tables
from benchmarks.harness.timing import race, side_by_side
from bf16lower import linear_cross_entropy, precision_lower, sparse_softmax_cross_entropy

Loss = Callable[..., Any]
DECORATED = ", decorated"


def saved_bytes(loss: Loss, floats: Sequence[jax.Array], labels: jax.Array) -> int:
    """What the forward pass hands to the backward pass."""
    pullback = jax.eval_shape(lambda y: jax.vjp(lambda *xs: loss(*xs, y), *floats)[1], labels)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pullback))


def compare(
    title: str,
    losses: Mapping[str, Loss],
    floats: Sequence[jax.Array],
    labels: jax.Array,
    rounds: int,
) -> None:
    contestants, temporary, saved = {}, {}, {}
    for name, loss in losses.items():
        step = jax.value_and_grad(lambda xs, y, loss=loss: loss(*xs, y).mean())
        jit: Any = precision_lower if name.endswith(DECORATED) else jax.jit
        compiled = jit(step).lower(floats, labels).compile()
        contestants[name] = functools.partial(compiled, floats, labels)
        temporary[name] = f"{compiled.memory_analysis().temp_size_in_bytes / 2**20:.0f} MiB"
        saved[name] = f"{saved_bytes(loss, floats, labels) / 2**20:.0f} MiB"
    columns = {"temporary memory": temporary, "saved for backward": saved}
    tables.show(side_by_side(race(contestants, rounds=rounds, warmup=1), columns), title)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--classes", type=int, default=32768)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args(arguments)
    rows, width, classes = options.rows, options.width, options.classes

    keys = jax.random.split(jax.random.key(0), 3)
    hidden = jax.random.normal(keys[0], (rows, width))
    weights = jax.random.normal(keys[1], (width, classes)) / width**0.5
    labels = jax.random.randint(keys[2], (rows,), 0, classes)
    print(f"{rows} rows × width {width} × {classes} classes\n")

    linear: dict[str, Loss] = {
        "optax on hidden @ weights": lambda h, w, y: optax_loss(h @ w, y),
        "linear_cross_entropy": linear_cross_entropy,
    }
    linear |= {name + DECORATED: loss for name, loss in linear.items()}
    for dtype in ("float32", "bfloat16"):
        floats = hidden.astype(dtype), weights.astype(dtype)
        compare(f"From {dtype} hidden states and weights", linear, floats, labels, options.rounds)

    sparse: dict[str, Loss] = {
        "optax, widened to f32": lambda x, y: optax_loss(x.astype(jnp.float32), y),
        "optax in bf16 (inexact)": optax_loss,
        "sparse_softmax_cross_entropy": sparse_softmax_cross_entropy,
    }
    logits = (hidden @ weights).astype(jnp.bfloat16)
    compare("From bfloat16 logits", sparse, (logits,), labels, options.rounds)


if __name__ == "__main__":
    main()
