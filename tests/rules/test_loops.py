"""Products that are fed back, or that steer a loop; and `Policy.narrow`, which overrules that."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from judged import F32, both, lowered, uniform, worst

from bf16lower import Policy, precision_lower
from support import BF16, decisions, error, normal

RATES = uniform(32, 32) / 2**13
ONE_STEP = jnp.eye(32) + RATES - jnp.diag(RATES.sum(1))
ROTATION = jnp.asarray(np.linalg.qr(normal(32, 32))[0])


def squared(p):
    for _ in range(10):
        p = p @ p
    return p


def rotated(x, rotation):
    return lax.fori_loop(0, 200, lambda _, x: x @ rotation, x)


@pytest.mark.parametrize(
    "power",
    [
        squared,
        lambda p: lax.fori_loop(0, 10, lambda _, p: p @ p, p),
        lambda p: jnp.linalg.matrix_power(p, 1000),
        lambda p: jax.vmap(lambda n: lax.fori_loop(0, n, lambda _, q: q @ p, p))(
            jnp.array([99, 400])
        ),
    ],
    ids=["unrolled", "loop", "matrix_power", "vmap"],
)
def test_powers_of_a_markov_chain_keep_their_row_sums(power):
    assert worst(lowered(power)(ONE_STEP).sum(-1), 1) < 1e-3


def test_the_gradient_of_a_linear_recurrence_is_as_exact_as_the_recurrence():
    gradient = jax.grad(lambda x, rotation: jnp.sin(rotated(x, rotation) / 9).mean(), (0, 1))
    assert error(*both(gradient, normal(16, 32), ROTATION)) < 1e-4


@pytest.mark.parametrize("fun", [rotated, lambda x, r: x @ squared(r)])
def test_feedback_in_a_16_bit_program_is_widened(fun):
    nearly_one = jnp.eye(32) + (ROTATION - ROTATION.T) / 2000
    assert error(*both(fun, normal(16, 32, dtype=BF16), nearly_one.astype(BF16))) < 0.005


def test_a_kalman_filter_keeps_its_likelihood():
    motion = jnp.kron(jnp.array([[1, 0.1, 0.005], [0, 1, 0.1], [0, 0, 1]]), jnp.eye(3))

    def likelihood(motion, sensor, track):
        def update(belief, seen):
            mean, spread = motion @ belief[0], motion @ belief[1] @ motion.T + jnp.eye(9) / 1000
            innovation = sensor @ spread @ sensor.T + jnp.eye(3) / 4
            gain = jnp.linalg.solve(innovation, sensor @ spread).T
            score = jax.scipy.stats.multivariate_normal.logpdf(seen, sensor @ mean, innovation)
            return (
                mean + gain @ (seen - sensor @ mean),
                spread - gain @ innovation @ gain.T,
            ), score

        return lax.scan(update, (jnp.zeros(9), 100 * jnp.eye(9)), track)[1].sum()

    tracks = normal(8, 1, 3) * jnp.arange(200)[:, None] + normal(8, 200, 3, seed=1) / 2
    assert worst(*both(jax.vmap(likelihood, (None, None, 0)), motion, jnp.eye(3, 9), tracks)) < 1


def adaptive_steps(w, y):
    """How many steps Heun's method takes, with Euler's as its error estimate."""

    def attempt(carry):
        t, h, y, count = carry
        slope = jnp.tanh(y @ w) @ w.T
        change = jnp.tanh((y + h * slope) @ w) @ w.T - slope
        excess = jnp.abs(h * change).max() / 1e-6
        new = jnp.where(excess < 1, y + h * (slope + change / 2), y)
        return t + h * (excess < 1), h * jnp.clip(0.9 / jnp.sqrt(excess), 0.2, 5), new, count + 1

    return lax.while_loop(lambda c: (c[0] < 0.1) & (c[3] < 4000), attempt, (0.0, 0.01, y, 0))[3]


def until_it_settles(w, x):
    def iterate(carry):
        new = jnp.tanh(carry[0] @ w / 2 + x)
        return new, jnp.abs(new - carry[0]).max().astype(F32) > 1e-5, carry[2] + 1

    return lax.while_loop(lambda c: c[1] & (c[2] < 500), iterate, (x, True, 0))[2]


W, Y = normal(32, 32) / 32**0.5, normal(16, 32, seed=1)


@pytest.mark.parametrize(
    ("count", "dtype"),
    [
        (lambda w, y: jax.vmap(adaptive_steps, (None, 0))(w, y).mean(), F32),
        (until_it_settles, F32),
        (until_it_settles, BF16),
    ],
)
def test_a_loop_that_watches_an_error_takes_the_steps_that_it_takes_in_f32(count, dtype):
    got, want = both(count, W.astype(dtype), Y.astype(dtype))
    assert float(got) == pytest.approx(float(want), rel=0.1)


def test_a_solvers_first_residual_is_as_exact_as_its_later_ones():
    def solve(w, b):
        return jax.scipy.sparse.linalg.cg(lambda x: (x @ w) @ w.T + x / 100, b, b, tol=1e-6)[0]

    assert error(*both(solve, W, Y)) < 1e-4


def test_an_encoder_before_an_adaptive_loop_is_narrowed():
    def encoded(w, v, x):
        return until_it_settles(w, jnp.tanh(jnp.tanh(x @ v) @ v) @ v)

    report = lowered(encoded).report(W, W.T, Y)
    assert [d.id for d in decisions(report, "narrowed")] == ["matmul#0", "matmul#1"]


@pytest.mark.slow
def test_a_batch_of_nuts_chains_mixes():
    numpyro = pytest.importorskip("numpyro")
    normal_law = numpyro.distributions.Normal

    def regression(x, y):
        w = numpyro.sample("w", normal_law(jnp.zeros(16)).to_event(1))
        numpyro.sample("y", normal_law(x @ w, 0.1), obs=y)

    def sample(key, x, y):
        kernel = numpyro.infer.NUTS(regression, max_tree_depth=6)
        sizes = {"num_warmup": 150, "num_samples": 100, "num_chains": 4}
        chains = numpyro.infer.MCMC(kernel, chain_method="vectorized", progress_bar=False, **sizes)
        chains.run(key, x, y)
        return chains.get_samples(group_by_chain=True)["w"]

    x = normal(500, 16)
    y = x @ normal(16, seed=1) + normal(500, seed=2) / 10
    draws = np.asarray(lowered(sample)(jax.random.PRNGKey(0), x, y))
    assert numpyro.diagnostics.split_gelman_rubin(draws).max() < 1.05


def two_angles(x, w):
    with jax.named_scope("first"):
        first = jnp.sin(x @ w)
    return first.sum() + jnp.cos(x @ w.T).sum()


@pytest.mark.parametrize("entry", ["first", "fir*", "matmul#0"])
def test_narrow_overrules_a_rule_for_the_ops_that_it_names(entry):
    report = lowered(two_angles, narrow=(entry,)).report(Y, W)
    assert [d.id for d in decisions(report, "narrowed")] == ["matmul#0"]
    assert [d.code for d in decisions(report, "kept")] == ["angle"]
    assert not decisions(report, "warning")


def test_narrow_names_the_same_op_under_an_outer_transform():
    def gradient(entry):
        return jax.grad(precision_lower(two_angles, Policy(matmul="all", narrow=(entry,))))(Y, W)

    exact = jax.grad(two_angles)(Y, W)
    assert error(gradient("matmul#0"), gradient("first")) == 0
    assert 1e-4 < error(gradient("matmul#0"), exact) < 0.02


def test_narrow_leaves_16_bit_code_as_written_yields_to_keep_and_reports_a_typo():
    narrow = Y.astype(BF16), W.astype(BF16)
    assert not decisions(lowered(two_angles, narrow=("*",)).report(*narrow), "widened")
    report = lowered(two_angles, narrow=("first", "frist"), keep=("first",)).report(Y, W)
    assert not decisions(report, "narrowed")
    assert [d.code for d in decisions(report, "warning")] == ["unmatched-narrow"]
