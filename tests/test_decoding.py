"""Generation in a loop on bf16 weights holds no f32 copy of them."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import models
import transformer
from bf16lower import precision_lower, to_bf16
from support import error
from timing import total_bytes

CONFIG = transformer.Config(layers=1, width=256, vocabulary=2048, batch=1, length=4)


@pytest.mark.parametrize(("target", "is_tied"), [("cpu", False), ("cpu", True), ("cpu-bf16", True)])
def test_a_decoding_loop_needs_little_more_than_half_the_memory(target, is_tied, quick_compiles):
    def generate(params, cache, tokens):
        def step(carry):
            position, cache, _ = carry
            head = {"head": params["embedding"].T} if is_tied else {}
            return position + 1, *models.decode(cache, params | head, tokens[:, position], position)

        start = 0, cache, jnp.zeros((1, CONFIG.vocabulary), params["embedding"].dtype)
        return lax.while_loop(lambda carry: carry[0] < tokens[0, -1] % 2 + 3, step, start)[2]

    args = transformer.init(CONFIG), models.init_cache(CONFIG), transformer.tokens(CONFIG)
    plain = jax.jit(generate).lower(*args).compile()
    lowered = precision_lower(generate, target=target).lower(*to_bf16(args)).compile()
    assert total_bytes(lowered.memory_analysis()) < 0.65 * total_bytes(plain.memory_analysis())
    assert error(lowered(*to_bf16(args)), plain(*args)) < 0.03
