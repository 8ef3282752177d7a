"""The train steps that steps.py compiles, each beside its form in bf16 by hand."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.models import transformer
from bf16lower import keep_f32, to_bf16
from training import gradient_step

DEVICES = 4
# The examples' batches are sized for a laptop's CPU.
BATCH_FACTOR = 64


@dataclass(frozen=True)
class Workload:
    """`step(state, batch)` and `by_hand(state, batch)`, with their arguments as shapes."""

    step: Callable[..., Any]
    by_hand: Callable[..., Any] | None
    state: Any
    batch: Any
    guarded: int = 0  # How many matmuls must keep f32's precision.


def in_bf16(loss: Callable[..., Any]) -> Callable[..., Any]:
    """Mixed precision by hand: the loss casts its f32 parameters and its batch."""
    return lambda params, *rest: loss(to_bf16(params), *rest[:-1], to_bf16(rest[-1]))


def example(name: str) -> Workload:
    job = importlib.import_module(name).EXAMPLE
    state, batch = jax.eval_shape(lambda: job.arguments(bf16=job.bf16))
    batch = jax.tree.map(
        lambda x: x.update(shape=(BATCH_FACTOR * len(x), *x.shape[1:])) if x.ndim else x, batch
    )
    return Workload(job.step, dataclasses.replace(job, loss=in_bf16(job.loss)).step, state, batch)


def transformer_step(*, bf16: bool) -> Workload:
    config = transformer.Config()

    def arguments() -> Any:
        params = transformer.init(config)
        state = {"params": params, "opt_state": transformer.OPTIMIZER.init(params)}
        # Each device gets the benchmark's batch.
        return to_bf16(state) if bf16 else state, jnp.tile(transformer.tokens(config), (DEVICES, 1))

    step, by_hand = (
        gradient_step(loss, transformer.OPTIMIZER)
        for loss in (transformer.loss, in_bf16(transformer.loss))
    )
    return Workload(step, by_hand, *jax.eval_shape(arguments))


def guarded() -> Workload:
    """Three matmuls that must stay f32, each for its own reason, and ordinary ones after them."""
    centres = jax.random.normal(jax.random.key(0), (256, 256))

    def loss(weights: jax.Array, x: jax.Array) -> jax.Array:
        distances = jnp.square(x).sum(1)[:, None] - 2 * x @ centres + jnp.square(centres).sum(0)
        waves = jnp.cos(jnp.exp(-distances) @ centres)
        with keep_f32():
            features = waves @ centres.T
        return jnp.square(jnp.tanh(features) @ weights).mean()

    square, rows = (jax.ShapeDtypeStruct((size, 256), jnp.float32) for size in (256, 4096))
    optimizer = optax.sgd(1e-3)
    state = {"params": square, "opt_state": jax.eval_shape(optimizer.init, square)}
    return Workload(gradient_step(loss, optimizer), None, state, rows, guarded=3)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "transformer": functools.partial(transformer_step, bf16=False),
    "transformer_bf16_state": functools.partial(transformer_step, bf16=True),
    **{
        name: functools.partial(example, name)
        for name in ("gumbel_flipout", "segmenter", "flow", "classifier")
    },
    "guarded": guarded,
}
