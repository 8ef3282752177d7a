"""Train with bf16 state under each optimizer of optax that can be built with its defaults.

With --8-bit, the weights are bf16 and the optimizer is under `with_8bit_state`. Each must end
within 2% of f32's loss, or warn. Run it to see the table: it takes a few minutes.
"""

import inspect
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib

from bf16lower import PrecisionWarning, precision_lower, to_bf16, with_8bit_state

RATE, STEPS = 3e-4, 200
_random = np.random.default_rng(0)
X = jnp.asarray(_random.standard_normal((256, 64)), jnp.float32)
START = [jnp.asarray(_random.standard_normal((64, 64)) / 6, jnp.float32) for _ in range(2)]
Y = X @ START[1] + _random.standard_normal((256, 64), np.float32)


def loss(params):
    return jnp.square(jnp.tanh(X @ params[0]) @ params[1] - Y).mean()


def optimizers():
    """By name. An optimizer has a learning rate, which is all that it may require."""
    for module in (optax, optax.contrib):
        for name, make in sorted(vars(module).items()):
            if not inspect.isfunction(make) or name.startswith(("_", "scale")):
                continue
            parameters = inspect.signature(make).parameters
            required = {n for n, each in parameters.items() if each.default is each.empty}
            if required <= {"learning_rate"} and {"learning_rate", "max_learning_rate"} & {
                *parameters
            }:
                has_none = "learning_rate" in parameters and not parameters["learning_rate"].default
                yield name, make(RATE) if required or (has_none and name != "lbfgs") else make()


def final_loss(optimizer, jit, cast):
    is_sophia = "Hutchinson" in str(jax.tree.structure(optimizer.init(START)))
    optimizer = optax.with_extra_args_support(optimizer)

    def step(params, state):
        value, grads = jax.value_and_grad(loss)(params)
        extra = {"value": value, "grad": grads, "value_fn": loss}
        extra |= {"obj_fn": loss} if is_sophia else {}
        updates, state = optimizer.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    step, state = jit(step), cast((START, optimizer.init(START)))
    for _ in range(STEPS):
        state = step(*state)
    return float(loss(state[0]))


def outcome(optimizer, in_8_bits=False):
    """How far its loss is from f32's, and its warnings."""
    right = final_loss(optimizer, jax.jit, lambda tree: tree)
    with warnings.catch_warnings(record=True, action="always") as caught:
        coded = with_8bit_state(optimizer) if in_8_bits else optimizer
        got = final_loss(
            coded, precision_lower, (lambda s: (to_bf16(s[0]), s[1])) if in_8_bits else to_bf16
        )
    said = [str(each.message) for each in caught if each.category is PrecisionWarning]
    return got / right - 1, said


def main():
    silent, names = [], [name for name in sys.argv[1:] if name != "--8-bit"]
    for name, optimizer in optimizers():
        if names and name not in names:
            continue
        try:
            gap, said = outcome(optimizer, "--8-bit" in sys.argv)
        except (TypeError, ValueError) as error:
            print(f"{name:24} does not run: {' '.join(str(error).split())[:160]}", flush=True)
            continue
        print(f"{name:24} {gap:+8.2%}", *said, sep="\n    ", flush=True)
        silent += [] if abs(gap) <= 0.02 or said else [name]
    sys.exit(f"Silently wrong: {', '.join(silent)}" if silent else 0)


if __name__ == "__main__":
    main()
