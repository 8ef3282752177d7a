"""The speed and the memory of `with_8bit_state`, and what rounding many leaves takes to compile."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.harness import tables
from benchmarks.harness.once import in_new_process, peak_bytes, timed
from benchmarks.harness.timing import race, total_bytes, with_state
from benchmarks.models import transformer
from benchmarks.models.transformer import OPTIMIZER, Config
from bf16lower import Policy, precision_lower, to_bf16, with_8bit_state

MOST_STATE, LEAST_SAVED, LEAST_SPEED = 4.2, 1.5, 0.9
MOST_TIME, MOST_MEMORY = 2, 1.5
SHAPES = [(64, 64), (64,), (64, 256), (256,), (256, 64)]


def step_with(optimizer: Any, loss: Any) -> Any:
    def step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(params, batch)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def steps() -> list[str]:
    batch, calls, sizes = transformer.tokens(Config()), {}, {}
    for name, optimizer in {"`to_bf16`": OPTIMIZER, "8 bits": with_8bit_state(OPTIMIZER)}.items():
        params = to_bf16(transformer.init(Config()))
        state, count = (params, optimizer.init(params)), optax.tree.size(params)
        lowered = precision_lower(step_with(optimizer, transformer.loss), donate_argnums=(0, 1))
        step = lowered.lower(*state, batch).compile()
        held = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
        sizes[name] = held / count, total_bytes(step.memory_analysis()) / count
        calls[name] = with_state(step, state, batch)
    times = race(calls, rounds=9, calls=3)
    rows = [["`transformer`", "state", "peak", "time"]]
    rows += [[name, *(f"{x:.2f}" for x in sizes[name]), str(times[name])] for name in calls]
    tables.show(rows, "sizes are in bytes a parameter")
    (_, before), (held, after) = sizes.values()
    slow, ours = (each.median for each in times.values())
    claims = {
        f"the state is at most {MOST_STATE} bytes a parameter": held <= MOST_STATE,
        f"the peak falls by {LEAST_SAVED}": before - after >= LEAST_SAVED,
        f"it is {LEAST_SPEED}× as fast, not {slow / ours:.2f}×": slow / ours >= LEAST_SPEED,
    }
    return [claim for claim, holds in claims.items() if not holds]


def first_call(leaves: int, is_lowered: bool) -> tuple[float, int]:
    params = [jnp.ones(SHAPES[n % len(SHAPES)], jnp.bfloat16) for n in range(leaves)]
    optimizer = optax.chain(optax.clip_by_global_norm(1), OPTIMIZER)

    def step(params: Any, state: Any, gradients: Any) -> Any:
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    arguments = jax.block_until_ready((params, optimizer.init(params), [x / 9 for x in params]))
    jitted = precision_lower(step, Policy(check="off")) if is_lowered else jax.jit(step)
    return timed(lambda: jax.block_until_ready(jitted(*arguments)))[1], peak_bytes()


def compiling(leaves: int) -> list[str]:
    (seconds, peak), ours = (in_new_process(first_call, leaves, way) for way in (False, True))
    time, memory = ours[0] / seconds, ours[1] / peak
    row = [f"{leaves:,}", f"{seconds:.1f} s, {peak >> 20:,} MiB", f"{time:.2f}×", f"{memory:.2f}×"]
    tables.show([["bf16 leaves", "`jax.jit`", "time", "peak memory"], row])
    failed = [f"at most {MOST_TIME}× the time"] * (time > MOST_TIME)
    return failed + [f"at most {MOST_MEMORY}× the memory"] * (memory > MOST_MEMORY)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["steps", "compiling"])
    parser.add_argument("--leaves", type=int, default=1000)
    options = parser.parse_args()
    return tables.exit_status(steps() if options.part == "steps" else compiling(options.leaves))


if __name__ == "__main__":
    raise SystemExit(main())
