"""State in float16, in 8-bit floats, and cut down by `reduce_precision`."""

import gfloat
import gfloat.formats
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from bf16lower import Policy, PrecisionWarning, precision_lower
from support import f64, normal

ORACLES = {
    "float16": gfloat.formats.format_info_binary16,
    "float8_e4m3fn": gfloat.formats.format_info_ocp_e4m3,
    "float8_e5m2": gfloat.formats.format_info_ocp_e5m2,
}
# How state is held, how an f32 value is put there, and the spacing just below 1.
FORMATS = {
    "float16": ("float16", lambda x: x.astype("float16"), 2**-11),
    "e4m3": ("float8_e4m3fn", lambda x: x.astype("float8_e4m3fn"), 2**-4),
    "e5m2": ("float8_e5m2", lambda x: x.astype("float8_e5m2"), 2**-3),
    "cut": ("float32", lambda x: lax.reduce_precision(x, 5, 6), 2**-7),
    "cut and cast": ("bfloat16", lambda x: lax.reduce_precision(x, 8, 4).astype("bfloat16"), 2**-5),
}


def stored(dtype, values, put=None):
    """Each of `values`, as 4,096 pieces of state have come to it in one step from zero."""
    put = put or (lambda x: x.astype(dtype))
    step = precision_lower(lambda w, g, rate: put(w.astype("float32") + rate * g))
    rows = jnp.broadcast_to(jnp.asarray(values, "float32")[:, None], (len(values), 4096))
    return f64(step(jnp.zeros(rows.shape, dtype), rows, 1.0))


@pytest.mark.parametrize("dtype", ORACLES)
def test_a_value_goes_to_one_of_its_neighbours_without_bias(dtype):
    info, random = ORACLES[dtype], np.random.default_rng(0)
    powers = random.uniform(np.log2(info.smallest_subnormal) - 3, np.log2(info.max), 300)
    values = f64(np.float32([*random.choice([-1, 1], 300) * 2**powers, 0, 1, info.max]))
    low, high = (
        gfloat.round_ndarray(info, values, way)[:, None]
        for way in (gfloat.RoundMode.TowardNegative, gfloat.RoundMode.TowardPositive)
    )
    got = stored(dtype, values)
    assert np.all((got == low) | (got == high))
    assert np.all(np.abs(got.mean(1) - values) <= 5 * (high - low)[:, 0] / 2 / 64)


@pytest.mark.parametrize("dtype", ORACLES)
def test_what_is_finite_stays_so_and_what_is_not_shows(dtype):
    largest = ORACLES[dtype].max
    got = stored(dtype, [1.02 * largest, -3e38, np.inf, np.nan])
    assert np.all(got[:2] == [[largest], [-largest]])
    assert not np.isfinite(got[2]).any() and np.isnan(got[3]).all()


@pytest.mark.checked
def test_state_that_is_held_back_from_overflow_is_warned_of():
    step = precision_lower(lambda total, x: (0.9 * total + 1e3 * x).astype(total.dtype))
    with pytest.warns(PrecisionWarning, match="float16|away|size"):
        step(jnp.zeros(256, "float16"), 300 + normal(256))


def test_a_cut_has_no_subnormals_and_is_unbiased_there_too():
    values = np.array([1e-6, -2e-5, 6e-5, 0.3, -77.7])
    got = stored("float32", values, lambda x: lax.reduce_precision(x, 5, 3))
    assert np.array_equal(got, lax.reduce_precision(np.float32(got), 5, 3))
    assert np.all(np.abs(got.mean(1) - values) <= 5 * np.ptp(got, axis=1) / 2 / 64)


@pytest.mark.checked
@pytest.mark.parametrize("is_loop", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_an_update_far_under_the_spacing_follows_f32_in_the_mean(name, is_loop):
    dtype, put, spacing = FORMATS[name]

    def step(w):
        return put(w.astype("float32") - spacing / 100 * jnp.ones(w.shape))

    def run(jit):
        w = jnp.ones(2**14, dtype)
        if is_loop:
            return f64(jit(lambda: lax.fori_loop(0, 200, lambda _, w: step(w), w))())
        jitted = jit(step)
        for _ in range(200):
            w = jitted(w)
        return f64(w)

    assert np.all(run(jax.jit) == 1)
    assert (1 - run(precision_lower).mean()) / spacing == pytest.approx(2, abs=0.05)


@pytest.mark.checked
@pytest.mark.parametrize("dtype", ORACLES)
def test_arithmetic_in_the_format_itself_has_exact_constants(dtype):
    step, w = precision_lower(lambda w: 0.9999 * w), jnp.ones(2**16, dtype)
    for _ in range(300):
        w = step(w)
    assert f64(w).mean() == pytest.approx(0.9999**300, abs=0.002)


@pytest.mark.checked
def test_an_optimizer_trains_float16_weights():
    sgd, x = optax.sgd(1e-6, momentum=0.9), normal(64, 64).astype("float16")

    def step(w, state):
        grads = jax.grad(lambda w: jnp.square(x @ w).mean(dtype="float32"))(w)
        updates, state = sgd.update(grads, state)
        return optax.apply_updates(w, updates), state

    def moved(step, dtype):
        w = jnp.ones((64, 64), dtype)
        state = w, sgd.init(w)
        for _ in range(200):
            state = step(*state)
        return 1 - f64(state[0]).mean()

    right = moved(jax.jit(step), "float32")
    assert moved(jax.jit(step), "float16") == 0
    assert moved(precision_lower(step), "float16") == pytest.approx(right, rel=0.1)


@pytest.mark.parametrize("name", ["float16", "e4m3", "cut"])
def test_with_no_noise_it_runs_as_written_and_warns(name):
    dtype, put, _ = FORMATS[name]
    step = precision_lower(lambda w: put(w.astype("float32") - 1e-5))
    with pytest.warns(PrecisionWarning, match="state is rounded to nearest"):
        assert np.all(f64(jax.jit(lambda w: step(w))(jnp.ones(64, dtype))) == 1)


@pytest.mark.parametrize(
    "fun",
    [
        lambda x, w: lax.reduce_precision(jnp.tanh(x @ w), 5, 2) @ w,
        lambda x, w: (x / 8).astype("float8_e4m3fn").astype("float32") @ w,
        lambda x, w: x - 0.01 * lax.reduce_precision(w, 5, 2),
        lambda x, w: jnp.zeros((2, 64, 64), "float8_e5m2").at[0].set(x.astype("float8_e5m2")),
    ],
)
def test_what_is_only_quantized_keeps_its_bits(fun):
    args = normal(64, 64), normal(64, 64, seed=1)
    got = precision_lower(fun, Policy(matmul="off"))(*args)
    assert np.array_equal(f64(got), f64(jax.jit(fun)(*args)))


def cut(x):
    return lax.reduce_precision(x, 4, 3)


def f8(x):
    return x.astype("float8_e4m3fn")


def layers(put):
    def layer(h, w):
        wide = h.astype("float32")
        return put(wide + jnp.tanh(wide @ w) / 8), None

    return lambda tree: lax.scan(layer, put(tree["w"]), jnp.stack([tree["w"]] * 3))[0]


@pytest.mark.checked
@pytest.mark.parametrize(
    "fun",
    [
        lambda tree: {"w": cut(tree["w"] / 3)},
        lambda tree: {"cache": f8(tree["cache"].astype("float32") * 0.3)},
        lambda tree: {"cache": f8(tree["cache"].astype("float32").at[3].add(tree["w"][0]))},
        layers(f8),
        layers(cut),
    ],
)
def test_nor_is_a_quantizer_or_a_cache_taken_for_state(fun):
    tree = {"w": normal(64, 64), "cache": f8(normal(64, 64, seed=1))}
    got, want = (jax.tree.leaves(jit(fun)(tree))[0] for jit in (precision_lower, jax.jit))
    assert np.array_equal(f64(got), f64(want))
