"""A budget changes what is held, and never the result. `MEMORY_SEEDS=100` tries more networks."""

import os
import warnings

import jax
import pytest
from random_networks import EFFECTS, random_step

from bf16lower import Policy, precision_lower
from support import error


def run(compiled, args):
    EFFECTS.clear()
    result = jax.block_until_ready(compiled(*args))
    jax.effects_barrier()
    return result, len(EFFECTS), compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("seed", range(int(os.getenv("MEMORY_SEEDS", "4"))))
@pytest.mark.slow
def test_gradients_draws_and_effects_are_the_same_at_every_budget(seed):
    step, args = random_step(seed)
    expected, effects, roomy = run(jax.jit(step).lower(*args).compile(), args)
    for budget in (roomy * (0.4, 0.6, 0.8)[seed // 3 % 3], "min"):
        lowered = precision_lower(step, Policy(matmul="off", memory_budget=budget))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*cannot be met")
            actual, repeated, held = run(lowered.lower(*args).compile(), args)
        assert max(jax.tree.leaves(jax.tree.map(error, actual, expected))) < 1e-5
        assert repeated == effects
        assert held < roomy
