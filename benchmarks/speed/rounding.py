"""What stochastic rounding costs, and the memory that bf16 state saves."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.harness import tables
from benchmarks.harness.timing import race, side_by_side, total_bytes, with_state
from benchmarks.models import assorted, transformer
from bf16lower import Policy, precision_lower, stochastic_round, to_bf16

ELEMENTS = 2**24


def adam_update() -> tables.Rows:
    adam = optax.adam(1e-3)

    def update(params: Any, state: Any, gradients: Any) -> tuple[Any, Any]:
        updates, state = adam.update(gradients, state)
        return optax.apply_updates(params, updates), state

    params, gradients = jax.random.normal(jax.random.key(0), (2, ELEMENTS // 4096, 4096))
    wide = params, adam.init(params), gradients
    ways: dict[str, tuple[Any, Any]] = {
        "f32": (jax.jit, wide),
        "bf16, nearest": (
            functools.partial(precision_lower, policy=Policy(rounding="nearest")),
            to_bf16(wide),
        ),
        "bf16, stochastic": (precision_lower, to_bf16(wide)),
    }
    contestants, temporary = {}, {}
    for name, (jit, arguments) in ways.items():
        step = jit(update, donate_argnums=(0, 1))
        contestants[name] = with_state(step, arguments[:2], arguments[2])
        memory = step.lower(*arguments).compile().memory_analysis()
        temporary[name] = f"{memory.temp_size_in_bytes / 2**20:.1f} MiB"
    return side_by_side(race(contestants, rounds=31), {"temporary memory": temporary})


def with_random_bits(x: jax.Array, key: jax.Array) -> jax.Array:
    noisy = x.view(jnp.uint32) + jax.random.bits(key, x.shape, jnp.uint16)
    return (noisy >> 16).astype(jnp.uint16).view(jnp.bfloat16)


def cast() -> tables.Rows:
    """Each writes over its last result: a new array's page faults would outweigh the cast."""
    key = jax.random.key(0)
    x = jax.random.normal(key, (ELEMENTS,))
    casts: dict[str, Callable[..., jax.Array]] = {
        "with jax.random.bits": with_random_bits,
        "stochastic_round": stochastic_round,
        "nearest": lambda x, _: x.astype(jnp.bfloat16),
    }
    contestants = {}
    for name, fun in casts.items():
        overwrite = functools.partial(lambda fun, _, x, key: fun(x, key), fun)
        step = jax.jit(overwrite, donate_argnums=0, keep_unused=True)
        contestants[name] = with_state(step, (x.astype(jnp.bfloat16),), x, key)
    return side_by_side(race(contestants, rounds=31))


def state_memory() -> tables.Rows:
    config = transformer.Config(layers=12, vocabulary=1024, batch=2, length=64)

    def state() -> Any:
        params = assorted.init_llama(config)
        return params, transformer.OPTIMIZER.init(params)

    step = transformer.train_step(assorted.llama_loss)
    sizes = []
    for jit, make in ((jax.jit, state), (precision_lower, lambda: to_bf16(state()))):
        lowered = jit(step, donate_argnums=(0, 1)).lower(
            *jax.eval_shape(make), transformer.tokens(config)
        )
        sizes.append(total_bytes(lowered.compile().memory_analysis()) / 2**20)
    return [
        ["f32", "bf16 state", ""],
        [*(f"{n:.0f} MiB" for n in sizes), f"{sizes[1] / sizes[0]:.2f}×"],
    ]


if __name__ == "__main__":
    tables.show(adam_update(), f"a donated Adam update of {ELEMENTS:,} elements")
    tables.show(cast(), f"a cast of {ELEMENTS:,} elements")
    tables.show(state_memory(), "all the memory of a train step over 12 stacked layers")
