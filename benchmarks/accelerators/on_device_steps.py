"""What on_device.py times: whole AdamW steps, written in each way."""

import dataclasses
import functools
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.accelerators.on_device_cases import FORCED, Case, Outcome, Run, normal
from benchmarks.harness.timing import race, total_bytes, with_state
from benchmarks.models import convnets, long_models, transformer
from benchmarks.models.transformer import OPTIMIZER, Config, Loss, by_hand
from bf16lower import precision_lower

Way = tuple[Callable[..., Any], Loss]  # A jit, and the loss that it gets.


@jax.jit
def _distance(ours: Any, theirs: Any) -> jax.Array:
    def norm(tree: Any) -> jax.Array:
        return jnp.sqrt(sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(tree)))

    return norm(jax.tree.map(jnp.subtract, ours, theirs)) / norm(theirs)


class Contest:
    """Compiles the ways side by side, and then times one at a time, so that each has the memory."""

    def __init__(self, run: Run, ways: dict[str, Way], make: Callable[[], tuple[Any, ...]]) -> None:
        """`make` gives the parameters and then the batch."""
        self._run, self._make = run, functools.cache(make)
        self._ways = run.wanted(ways)
        self._f32: tuple[float, Any] | None = None  # Its time and its gradients.
        self._most_error = 0.05

    def cases(self) -> dict[str, Case]:
        return {name: functools.partial(self._measure, name) for name in self._ways}

    @functools.cached_property
    def _executables(self) -> dict[str, futures.Future[Any]]:
        params, *batch = self._make()
        arguments = params, jax.eval_shape(OPTIMIZER.init, params), *batch

        def build(jit: Callable[..., Any], loss: Loss) -> Any:
            step = jit(transformer.train_step(loss), donate_argnums=(0, 1))
            return step.lower(*arguments).compile()

        pool = futures.ThreadPoolExecutor()
        pending = {name: pool.submit(build, *way) for name, way in self._ways.items()}
        # One slow compile must not cost the others their turn.
        futures.wait(pending.values(), 0.8 * (self._run.deadline - time.monotonic()))
        pool.shutdown(wait=False, cancel_futures=True)
        return pending

    def _measure(self, name: str) -> Outcome:
        if not self._executables[name].done():
            raise TimeoutError("it was still compiling; raise --seconds")
        step, (params, *batch) = self._executables[name].result(), self._make()
        call = with_state(step, (params, OPTIMIZER.init(params)), *batch)
        # After one step, Adam's first moment is a tenth of the gradient.
        gradients = jax.tree.map(jnp.copy, call()[1][0].mu)
        timing = race({name: call}, rounds=5, calls=3)[name]
        figure = f"{timing}, {total_bytes(step.memory_analysis()) / 2**20:,.0f} MiB"
        if name == "f32":
            self._f32 = timing.median, gradients
        if name == "f32" or self._f32 is None:
            return figure, None
        error = float(_distance(gradients, self._f32[1]))
        figure += f", {self._f32[0] / timing.median:.2f}× f32's speed, gradient {error:.1%} off"
        if name == "bf16 by hand":  # Batch norm and ReLUs magnify any rounding.
            self._most_error = max(self._most_error, 1.5 * error)
        return figure, error <= self._most_error if name.startswith("bf16lower") else None


def _lowering(run: Run, **fields: Any) -> Callable[..., Any]:
    policy = dataclasses.replace(FORCED, matmul="all" if run.is_small else "auto", **fields)
    return functools.partial(precision_lower, policy=policy)


def gpt2(run: Run) -> dict[str, Case]:
    small = Config(layers=1, width=64, vocabulary=128, batch=2, length=32)
    config, loss = small if run.is_small else long_models.GPT2_SMALL, long_models.loss
    ways: dict[str, Way] = {
        "f32": (jax.jit, loss),
        "bf16 by hand": (jax.jit, by_hand(loss)),
        "the expert": (jax.jit, long_models.expert_loss(jax.default_backend())),
    }
    for mode in ("auto", "tiled", "off"):
        ways[f'bf16lower, attention="{mode}"'] = _lowering(run, attention=mode), loss
    return Contest(
        run, ways, lambda: (long_models.init(config), transformer.tokens(config))
    ).cases()


def resnet(run: Run) -> dict[str, Case]:
    """With no attention to fuse, an expert writes what "bf16 by hand" is."""
    widths, rows, side = ((8,), 4, 8) if run.is_small else ((64, 128, 256, 512), 128, 64)

    def make() -> tuple[Any, ...]:
        images, labels = normal(rows, side, side, 3), np.arange(rows, dtype=np.int32) % 10
        return convnets.init_resnet(widths, classes=10), *jax.device_put((images, labels))

    loss = convnets.resnet_loss
    ways: dict[str, Way] = {
        "f32": (jax.jit, loss),
        "bf16 by hand": (jax.jit, by_hand(loss)),
        "bf16lower": (_lowering(run), loss),
    }
    return Contest(run, ways, make).cases()
