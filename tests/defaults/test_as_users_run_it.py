"""With a user's own defaults: the check and LLVM's optimizations on, the default policy and
emitter, one device and no cache. `make test` runs this folder in a process without `conftest.py`.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from benchmarks.models import convnets, transformer
from benchmarks.models.transformer import Config
from bf16lower import precision_lower, to_bf16
from support import error, normal

QKV = tuple(normal(4, 1024, 8, seed=seed) for seed in range(3))
IMAGES, KERNEL = normal(4, 16, 64, 64), normal(16, 16, 3, 3, seed=1) / 12
LABELS = np.random.default_rng(0).integers(4096, size=(2, 2048))


def test_no_setting_is_changed():
    assert jax.device_count() == 1 and not jax.config.jax_compilation_cache_dir
    assert not jax.config.read("jax_disable_most_optimizations")
    assert "xla_cpu" not in os.getenv("XLA_FLAGS", "")


def causal_attention(q, k, v):
    return jax.nn.softmax(jnp.where(jnp.tri(1024, dtype=bool), q @ k.mT / 3, -1e30)) @ v


def next_token_loss(w, x, labels):
    return optax.softmax_cross_entropy_with_integer_labels((x @ w)[:, :-1], labels[:, 1:]).mean()


def safe_norm(x, w):
    y = lax.conv(x, w, (1, 1), "SAME")
    return jnp.abs(y).max() * jnp.sqrt(jnp.square(y / jnp.abs(y).max()).sum())


def upsampled(x, w):
    return lax.conv_transpose(x.transpose(0, 2, 3, 1), w.T, (2, 2), "SAME")


PROGRAMS = {
    "attention": (jax.grad(lambda *a: jnp.square(causal_attention(*a)).sum(), (0, 1, 2)), QKV),
    "next token": (
        jax.value_and_grad(next_token_loss),
        (normal(64, 4096) / 8, normal(2, 2048, 64), LABELS),
    ),
    "norm": (safe_norm, (IMAGES * 1e17, KERNEL)),
    "transposed convolution": (upsampled, (IMAGES, KERNEL)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_rewritten_program_is_checked_and_right(name):
    fun, args = PROGRAMS[name]
    lowered = precision_lower(fun)
    errors = jax.tree.map(error, lowered(*args), jax.jit(fun)(*args))
    assert max(jax.tree.leaves(errors)) < 0.02
    assert lowered.report(*args).check.startswith("checked against f32, and has")


def language_model():
    config = Config(layers=1, width=256, vocabulary=1024, batch=4, length=128)
    return transformer.loss, transformer.init(config), (transformer.tokens(config),)


def residual_network():
    batch = normal(16, 32, 32, 3), np.arange(16) % 10
    return convnets.resnet_loss, convnets.init_resnet((32,), classes=10), batch


@pytest.mark.parametrize(
    ("model", "stored"), [(language_model, to_bf16), (residual_network, lambda tree: tree)]
)
def test_training_with_donated_state_follows_f32(model, stored):
    loss, params, batch = model()

    def losses(jit, stored):
        step = jit(transformer.train_step(loss), donate_argnums=(0, 1))
        state, found = (
            stored(jax.tree.map(jnp.copy, (params, transformer.OPTIMIZER.init(params)))),
            [],
        )
        for _ in range(5):
            *state, value = step(*state, *batch)
            found.append(float(value))
        return found, step, state

    got, step, state = losses(precision_lower, stored)
    assert step.report(*state, *batch).check.startswith("checked against f32, and has")
    assert got[-1] < got[0]
    np.testing.assert_allclose(got, losses(jax.jit, lambda tree: tree)[0], rtol=0.02)
