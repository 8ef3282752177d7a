"""`everywhere`, on programs that know nothing of it."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import jit as imported_before

from bf16lower import everywhere
from bf16lower._lowering.records import listeners
from support import ALL, BF16, error, f64, normal, same_bits

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = normal(256, 64)
Y = jnp.tanh(X @ normal(64, 8, seed=1) / 8)


@pytest.fixture
def reports():
    heard = []
    listeners.append(lambda record: heard.append(record.report))
    yield heard
    listeners.pop()


def narrowed_share(reports):
    """Of the function with the most FLOPs."""
    return max(reports, key=lambda r: sum(d.flops for d in r.decisions)).narrowed_share


def test_what_the_block_makes_stays_lowered_and_nothing_else_is():
    def gram(x):
        return x.T @ x

    before = jax.jit(gram)
    with everywhere(ALL):
        made = [jax.jit(gram), imported_before(gram), jax.jit(donate_argnums=())(gram)]
        exact = [before(X), gram(X), jnp.einsum("ni,nj->ij", X, X)]
    assert all(1e-4 < error(each(X), exact[0]) < 1e-2 for each in made)
    assert all(error(each, jax.jit(gram)(X)) < 1e-6 for each in exact)


def test_every_keyword_is_the_programs_own():
    with everywhere():
        assert jax.jit(lambda rounding_key: rounding_key + 1)(rounding_key=2) == 3


def test_jitting_again_in_each_step_does_not_repeat_the_noise():
    def nudge(w):
        return w + 1e-4

    w = jnp.ones(1024, BF16)
    with everywhere():
        for _ in range(200):
            w = jax.jit(nudge)(w)
    assert f64(w).mean() == pytest.approx(1.02, abs=0.002) and f64(w).std() < 0.02


def test_nnx_objects_behave_as_under_jit():
    from flax import nnx

    def bump(model):
        model.bias[...] += 1
        return model

    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    with everywhere():
        returned = jax.jit(bump)(model)
    assert same_bits(returned, jax.jit(bump)(model)) and model.bias[0] == 0


def fit_keras():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(128, "gelu"), keras.layers.Dense(8)])
    model.compile(keras.optimizers.Adam(3e-3), "mse")
    return model.fit(np.asarray(X), np.asarray(Y), 64, epochs=10, verbose=0).history["loss"][-1]


def fit_nnx():
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(64, 128, rngs=rngs), nnx.gelu, nnx.Linear(128, 8, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, y):
        loss, grads = nnx.value_and_grad(lambda model: jnp.square(model(x) - y).mean())(model)
        optimizer.update(model, grads)
        return loss

    return [float(step(model, optimizer, X, Y)) for _ in range(40)][-1]


@pytest.mark.parametrize("fit", [fit_keras, fit_nnx])
def test_a_frameworks_training_is_narrowed_and_ends_at_f32s_loss(fit, reports):
    want = fit()
    with everywhere(ALL):
        got = fit()
    assert got != want and got == pytest.approx(want, rel=0.02)
    assert narrowed_share(reports) > 0.9


def fit_numpyro():
    import numpyro
    from numpyro import distributions, infer

    def model(x, y):
        w = numpyro.sample("w", distributions.Normal(0, 1).expand([8]).to_event(1))
        numpyro.sample("y", distributions.Normal(x @ w, 1), obs=y)

    guide = infer.autoguide.AutoMultivariateNormal(model)
    svi = infer.SVI(model, guide, numpyro.optim.Adam(0.05), infer.Trace_ELBO())
    return svi.run(jax.random.PRNGKey(0), 50, X[:, :8], Y[:, 0]).params


def solve_with_diffrax():
    import diffrax
    import equinox

    @equinox.filter_jit
    def solve(y):
        term = diffrax.ODETerm(lambda t, y, _: -y + jnp.tanh(X[:8, :8] @ y))
        control = diffrax.PIDController(rtol=1e-4, atol=1e-6)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.1, y, stepsize_controller=control)

    return solve(X[8, :8]).ys


@pytest.mark.parametrize("run", [fit_numpyro, solve_with_diffrax])
def test_other_fields_libraries_run(run, reports):
    with everywhere():
        got = run()
    assert reports and error(got, run()) < 1e-4
