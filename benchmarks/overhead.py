"""What the decorator adds to `jax.jit` in each call."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bf16lower import precision_lower
from timing import describe_machine, markdown, race, with_state


def call_cost(dtype: str) -> list[str]:
    def step(w: jax.Array) -> jax.Array:
        return w + 0.001

    state = (jnp.ones(8, dtype),)
    contestants = {jit.__name__: with_state(jit(step), state) for jit in (jax.jit, precision_lower)}
    plain, lowered = race(contestants, rounds=31, calls=2000).values()
    return [
        f"a call, {dtype} state",
        str(plain),
        str(lowered),
        f"+{(lowered.median - plain.median) * 1e6:.1f} µs",
    ]


def dispatch_cost(dtype: str, calls: int = 1000) -> list[str]:
    """In a loop that does not wait for results, as a training loop does not."""

    def seconds(step: Callable[..., Any]) -> float:
        w = step(jnp.ones(8, dtype))
        start = time.perf_counter()
        for _ in range(calls):
            w = step(w)
        w.block_until_ready()
        return (time.perf_counter() - start) / calls

    steps = [jit(lambda w: w + 0.001) for jit in (jax.jit, precision_lower)]
    plain, lowered = zip(*(map(seconds, steps) for _ in range(31)), strict=True)
    added = statistics.median(ours - theirs for ours, theirs in zip(lowered, plain, strict=True))
    medians = (f"{statistics.median(each) * 1e6:.1f} µs" for each in (plain, lowered))
    return [f"a call that does not wait, {dtype} state", *medians, f"{added * 1e6:+.1f} µs"]


def main() -> None:
    rows = [["", "jax.jit", "precision_lower", "cost"], *map(call_cost, ("float32", "bfloat16"))]
    rows += map(dispatch_cost, ("float32", "bfloat16"))
    print(f"{describe_machine()}\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()
