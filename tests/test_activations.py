import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import NamedSharding, P, lax

from benchmarks.models import transformer
from bf16lower import Policy, precision_lower, to_bf16
from support import ALL, BF16, decisions, error, gpu_text, normal

X, W = normal(256, 256), normal(3, 256, 256, seed=1) / 16


def result_types(text):
    return re.findall(r"stablehlo\.dot_general.* -> tensor<(?:\w+x)?(\w+)>", text)


def unrolled(weights, x):
    for w in weights:
        x = jax.nn.gelu(x @ w + 0.5)
    return jnp.square(x).mean()


def scanned(weights, x):
    return jnp.square(lax.scan(lambda x, w: (x + jax.nn.silu(x @ w), None), x, weights)[0]).mean()


@pytest.mark.parametrize("target", ["cpu", "cpu-bf16"])
@pytest.mark.parametrize(("model", "change"), [(unrolled, "rebuilt"), (scanned, "stacked")])
def test_gradients_survive_bf16_activations(model, change, target):
    lowered = precision_lower(jax.grad(model), ALL, target=target)
    assert any(change in d.reason for d in decisions(lowered.report(W, X), "rewritten"))
    assert error(lowered(W, X), jax.grad(model)(W, X)) < 0.01


def test_a_tpu_splits_a_stored_result_before_widening_it():
    def gated(w, x):
        gate, value = jnp.split(x @ w[0], 2, axis=1)
        return jnp.square((jnp.tanh(gate) * value) @ w[1, :128]).mean()

    lowered = precision_lower(jax.grad(gated), ALL, target="tpu")
    assert re.search(r"slice .* -> tensor<256x128xbf16>", lowered.lower(W, X).as_text())
    assert error(lowered(W, X), jax.grad(gated)(W, X)) < 0.01


def test_what_is_returned_is_never_rounded():
    def layers(w, x):
        hidden = x @ w[0]
        return hidden, jnp.einsum("ni,nj->ij", x, jnp.tanh(hidden))

    w, x = (array.astype(BF16).astype(jnp.float32) for array in (W, X))
    assert error(precision_lower(layers, ALL)(w, x)[0], x @ w[0]) < 1e-6


def test_a_small_residual_is_not_lost_in_its_prediction():
    w, x = jnp.ones((256, 256)), jnp.abs(X).astype(BF16).astype(jnp.float32)
    y = x @ w + 0.01 * normal(256, 256, seed=2)  # Near 200, where bf16's steps are 1.
    gradient = jax.grad(lambda w: jnp.square(x @ w - y).mean())
    assert error(precision_lower(gradient, ALL)(w), gradient(w)) < 0.02


def test_inference_keeps_its_results_in_f32():
    assert set(result_types(gpu_text(unrolled, W, X, policy=ALL))) == {"f32"}
    assert "bf16" in result_types(gpu_text(jax.grad(unrolled), W, X, policy=ALL))


@pytest.mark.parametrize("activation", [jax.nn.relu, jnp.tanh])
def test_a_gpu_fuses_a_convolutions_bias_and_keeps_its_gradient(activation):
    def loss(layers, x):
        for kernel, bias in layers:
            x = activation(lax.conv(x, kernel, (1, 1), "SAME") + bias[:, None, None])
        return jnp.square(lax.conv(x, kernel, (1, 1), "SAME") - 1).mean()

    layers = [(normal(16, 16, 3, 3, seed=n) / 12, normal(16, seed=n)) for n in (1, 2)]
    args, step = (layers, normal(16, 16, 16, 16)), jax.value_and_grad(loss)
    assert len(re.findall(r"add .*16x16x16x16xbf16", gpu_text(step, *args, policy=ALL))) == 2
    ours, theirs = precision_lower(step, ALL, target="gpu")(*args), jax.jit(step)(*args)
    assert max(jax.tree.leaves(jax.tree.map(error, ours, theirs))) < 0.05


def test_float16_results_stay_f32():
    policy = Policy(compute="float16", matmul="all")
    assert set(result_types(gpu_text(jax.grad(unrolled), W, X, policy=policy))) == {"f32"}


def test_a_gpu_stores_a_gradient_in_bf16_only_if_it_is_just_a_step():
    gradient = jax.grad(lambda w, x: jnp.square(x @ w).mean())
    assert result_types(gpu_text(gradient, W[0], X, policy=ALL))[-1] == "f32"
    step = gpu_text(lambda w, x: w - 1e-3 * gradient(w, x), W[0], X, policy=ALL)
    assert result_types(step)[-1] == "bf16"


@pytest.mark.parametrize("collectives", [True, False])
def test_only_the_wire_adds_the_devices_parts_in_bf16(collectives):
    mesh = jax.make_mesh((8,), ("model",), (jax.sharding.AxisType.Auto,))
    split = jax.device_put(W[0], NamedSharding(mesh, P("model")))
    x = jax.device_put(X, NamedSharding(mesh, P(None, "model")))
    policy = Policy(matmul="all", collectives=collectives)
    gradient = jax.grad(lambda w, x, v: jnp.square(jnp.tanh(x @ v) @ w).sum())
    text = gpu_text(gradient, W[1], x, split, policy=policy)
    assert ("bf16lower.wire" in text) == ("bf16" in result_types(text)) == collectives


def test_a_transformer_step_needs_less_memory_than_bf16_by_hand():
    config = transformer.Config(layers=2, width=256, vocabulary=512)
    params = jax.eval_shape(lambda: transformer.init(config))
    ways = [
        precision_lower(jax.grad(transformer.loss), ALL, target="cpu-bf16"),
        jax.jit(jax.grad(transformer.by_hand(transformer.loss))),
    ]
    compiled = (way.lower(params, transformer.tokens(config)).compile() for way in ways)
    ours, by_hand = (each.memory_analysis().temp_size_in_bytes for each in compiled)
    assert ours < by_hand


def test_a_donated_adam_update_copies_no_moment():
    adam = optax.adam(1e-3)

    def update(params, state, gradients):
        updates, state = adam.update(gradients, state)
        return optax.apply_updates(params, updates), state

    arguments = to_bf16((X, adam.init(X), X))
    compiled = precision_lower(update, donate_argnums=(0, 1)).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1024


@pytest.mark.parametrize("target", ["cpu", "cpu-bf16"])
def test_a_vector_times_stored_weights(target):
    def products(w, x):
        return x @ w[0], w[1] @ x, jnp.einsum("k,bnk->bn", x, w)

    w, x = to_bf16((normal(2, 512, 512), normal(512, seed=1)))
    lowered = precision_lower(products, target=target)
    assert error(lowered(w, x), products(np.float32(w), np.float32(x))) < 2**-8
    assert len(decisions(lowered.report(w, x), "rewritten")) == 3
