"""A training step's gradient may be far from f32's and do no harm, or it may."""

import warnings

import jax
import jax.numpy as jnp
import optax
import pytest

from bf16lower import PrecisionWarning, precision_lower
from support import ALL, normal

pytestmark = pytest.mark.checked


def trained(jit, loss, params, optimizer, batches):
    @jit
    def step(params, state, x):
        value, gradient = jax.value_and_grad(loss)(params, x)
        extra = {"value": value, "grad": gradient, "value_fn": lambda params: loss(params, x)}
        updates, state = optax.with_extra_args_support(optimizer).update(
            gradient, state, params, **extra
        )
        return optax.apply_updates(params, updates), state, value

    state = optimizer.init(params)
    for x in batches:
        params, state, _ = step(params, state, x)
    return float(loss(params, batches[0])), step.report(params, state, x) if jit is lower else None


def lower(step):
    return precision_lower(step, ALL)


def test_a_deep_normalized_networks_gradient_errs_by_noise_and_stays_narrow():
    def loss(ws, x):
        y = x[:, :1]
        for w in ws:
            x = jax.nn.relu(jax.nn.standardize(x @ w, 0))
        return jnp.square(x.mean(1, keepdims=True) - y).mean()

    ws, batches = [normal(64, 64, seed=n) / 8 for n in range(24)], normal(2, 128, 64, seed=99)
    with warnings.catch_warnings(action="error"):
        _, report = trained(lower, loss, ws, optax.adam(1e-5), batches)
    assert report.narrowed_share == 1 and "difference between two batches" in report.check


def test_an_error_that_points_the_same_way_for_each_batch_is_repaired():
    target = normal(64, 64, seed=1) / 8

    def loss(w, x):
        return jnp.square(x @ w - x @ (target + 30)).mean()

    args = loss, jnp.full((64, 64), 30.0) + 0.8 * target, optax.sgd(5), normal(40, 256, 64)
    with pytest.warns(PrecisionWarning, match="repaired"):
        assert trained(lower, *args)[0] < 2 * trained(jax.jit, *args)[0]


def test_a_physics_informed_network_on_a_fine_stencil_is_repaired():
    def u(ws, t):
        return (jnp.tanh(jnp.tanh(t * ws[0] + ws[1]) @ ws[2]) @ ws[3]).mean(1, keepdims=True)

    def loss(ws, t):
        slope = (u(ws, t + 1e-3) - u(ws, t - 1e-3)) / 2e-3
        return jnp.square(slope - jnp.cos(3 * t)).mean()

    ws = [normal(64), normal(64, seed=1), *(normal(2, 64, 64, seed=2) / 8)]
    args = loss, ws, optax.adam(3e-3), normal(150, 128, 1) / 2
    with pytest.warns(PrecisionWarning, match="repaired"):
        assert trained(lower, *args)[0] < 2 * trained(jax.jit, *args)[0]


def test_l_bfgs_reaches_f32s_minimum():
    a = normal(256, 64) * jnp.geomspace(1, 0.1, 64)
    b = jnp.matmul(a, normal(64, 16, seed=1), precision="highest")

    def loss(w, a):
        return jnp.square(a @ w - b).mean()

    args = loss, jnp.zeros((64, 16)), optax.lbfgs(), [a] * 140
    with warnings.catch_warnings(action="ignore", category=PrecisionWarning):
        assert trained(lower, *args)[0] < 1e-9
