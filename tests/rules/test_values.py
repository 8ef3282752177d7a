"""Domains, rankings, coordinates, the program's own casts, and float16's range."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from judged import F32, both, lowered, uniform, unit, worst

from bf16lower import all_finite
from support import BF16, decisions, error, f64, normal, same_bits

pytestmark = pytest.mark.real_emitter
X, W = normal(64, 64), normal(64, 64, seed=1)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    "of_cosine",
    [
        lambda c: jnp.sqrt(2 - 2 * c + 1e-5),
        lambda c: jnp.arccos(0.9999 * c),
        lambda c: 1 / (-1.001 + c),
        lambda c: jnp.log1p(-0.9999 * c),
        lambda c: jnp.maximum(1.001 + -c, 0) ** -0.5,
    ],
)
def test_a_cosine_stays_inside_a_functions_domain(of_cosine, dtype):
    assert error(*both(lambda x: of_cosine(unit(x) @ unit(x).T), X.astype(dtype))) < 0.005


@pytest.mark.parametrize(
    "decide",
    [
        lambda s: lax.top_k(s, 3)[1],
        lambda s: s.argmin(1),
        lambda s: jnp.argsort(s)[:, :8],
        lambda s: s > 576,
        lambda s: s >= jnp.sort(s)[:, -3:-2],
    ],
)
def test_16_bit_scores_are_ranked_by_their_accumulator(decide):
    queries, documents = (3 + X / 64).astype(BF16), (3 + W / 8).astype(BF16)
    got, want = both(lambda q, d: decide(q @ d.T), queries, documents)
    assert np.mean(got != want) < 0.002


def test_scores_of_unit_vectors_do_not_tie():
    topic = 2 * normal(384)
    args = [(topic + normal(n, 384, seed=n)).astype(BF16) for n in (128, 1024)]
    got, want = both(lambda q, d: lax.top_k(unit(q) @ unit(d).T, 10)[1][:, 0], *args)
    assert np.mean(got != want) < 0.1


def test_a_maximum_is_still_reached_when_its_rival_is_rounded():
    def reaches(x, w):
        scores = x @ w
        carried = lax.fori_loop(0, 2, lambda _, s: s[::-1], scores)
        return (carried >= scores.max(1, keepdims=True)).any(1)

    assert lowered(reaches)(X.astype(BF16), W.astype(BF16)).all()


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.relu6, jax.nn.leaky_relu])
def test_an_activations_tests_are_not_thresholds(activation):
    def pullback(x, w):
        hidden, transpose = jax.vjp(lambda w: activation(x @ w), w)
        return hidden, transpose(x)

    assert not decisions(lowered(pullback).report(X.astype(BF16), W.astype(BF16)), "widened")


@pytest.mark.parametrize(
    ("drops", "share"),
    [
        (lambda key, rate: jax.random.uniform(key, (2**17,), BF16) <= rate, 0),
        (lambda key, rate: jax.random.uniform(key, (2**17,), BF16) <= 0, 0),
        (lambda key, rate: jax.random.uniform(key, (2**17,), BF16) > 0.999, 0.001),
        (lambda key, rate: jax.random.bernoulli(key, (rate + 0.001).astype(BF16), (2**17,)), 0.001),
    ],
)
def test_a_16_bit_draw_meets_a_small_rate(drops, share):
    assert np.mean(lowered(drops)(jax.random.key(0), F32(0))) == pytest.approx(share, abs=3e-4)


@pytest.mark.parametrize(
    ("axis", "dtype"),
    [
        (lambda: jnp.linspace(-1, 1, 30), F32),
        (lambda: (jnp.arange(30) + 0.5) / 30, F32),
        (lambda: np.linspace(-1, 1, 30, dtype=np.float32), F32),
        (lambda: jnp.linspace(-1, 1, 30), BF16),
    ],
)
def test_an_expected_position_keeps_its_subpixel_accuracy(axis, dtype):
    def expected(scores):
        grid = jnp.stack(jnp.meshgrid(axis(), axis()), -1).reshape(-1, 2).astype(scores.dtype)
        return 512 * jnp.dot(jax.nn.softmax(scores), grid, preferred_element_type=F32)

    assert worst(*both(expected, (8 * normal(64, 900)).astype(dtype))) < 0.01


def test_a_pixel_grid_in_the_images_type_warps_it_rightly():
    def shifted(row, flow):
        return jax.scipy.ndimage.map_coordinates(row, [jnp.arange(1024, dtype=row.dtype) + flow], 1)

    assert error(*both(shifted, normal(1024, dtype=BF16), normal(1024, seed=1, dtype=BF16))) < 0.01


@pytest.mark.parametrize(("dtype", "share"), [(jnp.uint8, 1), (jnp.int32, 0)])
def test_pixels_are_not_indices(dtype, share):
    decode = lowered(lambda x, w: jnp.round(jnp.clip(x @ w, 0, 255)).astype(dtype))
    assert decode.report(X, W).narrowed_share == share


@pytest.mark.parametrize(
    "finish",
    [
        lambda logits: jax.nn.log_softmax((logits / 0.7).astype(F32)),
        lambda logits: jax.nn.log_softmax(logits.astype(F32).T / 0.7),
        lambda logits: jnp.cos(logits.astype(F32)),
        lambda logits: jnp.sort(logits.astype(F32)),
    ],
)
def test_a_cast_to_f32_gets_the_accumulator(finish):
    assert worst(*both(lambda x, w: finish(x @ w), X.astype(BF16), W.astype(BF16))) < 1e-3


TABLE = jnp.cumprod(1 - jnp.linspace(1e-3, 1e-2, 64))


@pytest.mark.parametrize(
    "use",
    [
        lambda table, x: jnp.sqrt(1 - table.astype(x.dtype)[jnp.arange(64) % 4])[:, None] * x,
        lambda table, x: x / (1 - table.astype(x.dtype)),
        lambda table, x: jnp.cos(jnp.outer(jnp.arange(200, dtype=x.dtype), table.astype(x.dtype))),
        lambda table, x: jnp.sin(30 * (jnp.tile(table, (8, 1)).astype(x.dtype) @ x)),
        lambda table, x: jax.nn.standardize((100 + table).astype(x.dtype), algorithm="stable") * x,
    ],
    ids=["schedule", "divisor", "rotary", "coordinates", "centred"],
)
def test_a_table_that_is_cast_to_match_is_read_in_f32(use):
    assert error(*both(use, TABLE, X.astype(BF16))) < 0.01


def split(x):
    high = x.astype(BF16)
    return jnp.exp(x - high.astype(F32))


def returned(x):
    rounded = x.astype(BF16)
    return jnp.exp(rounded.astype(F32)), rounded


def stored(x):
    rounded = x.astype(BF16)
    return jnp.exp(rounded.astype(F32)), jnp.zeros((2, 64, 64), BF16).at[1].set(rounded)


@pytest.mark.parametrize("fun", [split, returned, stored])
def test_a_cast_that_is_made_on_purpose_stays(fun):
    assert error(lowered(fun)(8 * X), fun(8 * X)) < 1e-6


def test_two_bf16_parts_add_up_to_the_whole():
    def parts(x):
        return x.astype(BF16), (x - x.astype(BF16).astype(F32)).astype(BF16)

    assert same_bits(lowered(parts)(X), parts(X))


def test_structural_similarity_in_16_bits():
    def variance(image):
        def blur(x):
            return lax.conv(x, jnp.ones((1, 1, 4, 4), x.dtype) / 16, (1, 1), "VALID")

        return blur(image * image) - blur(image) ** 2

    assert error(*both(variance, (0.6 + X[None, None] / 50).astype(BF16))) < 0.01


def test_a_decay_next_to_one_keeps_its_powers():
    def decays(heads):
        return (1 - 2 ** (-5 - heads))[:, None] ** jnp.arange(256, dtype=heads.dtype)

    assert worst(*both(decays, jnp.arange(8, dtype=BF16))) < 0.005


def test_a_sum_that_is_written_term_by_term_keeps_its_small_terms():
    assert error(*both(sum, (2.3 + X[:, :8] / 99).astype(BF16).at[0].set(2000))) < 0.005


def test_a_congruence_is_factorized_in_f32():
    def spectrum(a, b):
        return jnp.linalg.eigvalsh(a @ b @ a.T)

    assert error(*both(spectrum, X, W + W.T)) < 1e-5


@pytest.mark.parametrize(
    "loss",
    [
        lambda out: jnp.square(out - 1).sum(),
        lambda out: (out * X).sum(),
        lambda out: -jax.nn.relu(out).sum(),
        jnp.sum,
    ],
)
def test_a_scaled_gradient_overflows_float16(loss):
    gradient = jax.grad(lambda w, x: 2.0**17 * loss(x @ w))
    assert not all_finite(lowered(gradient, compute="float16")(W, X))


@pytest.mark.parametrize(
    "masked",
    [
        lambda x, keep: jnp.where(keep, x, -1e9),
        lambda x, keep: x + ~keep * -1e9,
        lambda x, keep: x / 2 - 1e9 * (1 - keep.astype(F32)),
    ],
)
def test_a_mask_saturates_float16(masked):
    product = lowered(lambda x, keep, w: masked(x, keep) @ w, compute="float16")
    assert np.isfinite(f64(product(X, uniform(64, 64) < 0.9, W))).all()


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    "turn",
    [
        lambda angle: jnp.exp(1j * angle),
        lambda angle: jnp.exp(-0.5 - 2j * np.pi * angle.T / 5),
        lambda angle: jnp.expm1(lax.complex(jnp.zeros_like(angle, F32), angle.astype(F32))),
        lambda angle: 1j**angle,
    ],
)
def test_the_argument_of_a_complex_exponential_is_an_angle(turn, dtype):
    args = (8 * X).astype(dtype), W.astype(dtype)
    assert worst(*both(lambda x, w: turn(x @ w).imag, *args)) < 0.002


def test_a_complex_product_with_no_exponential_has_no_angle():
    def spectrum(x, w, phases):
        return jnp.fft.fft(x @ w) * jnp.exp(1j * phases) * (x @ w.T)

    assert lowered(spectrum).report(X, W, X).narrowed_share == 1


@pytest.mark.parametrize(
    "square",
    [lambda x: abs(x) ** 2, lambda x: abs(x) * abs(x), lambda x: jnp.power(jnp.fabs(x), 2.0)],
)
def test_the_square_of_a_magnitude_cancels_as_any_square_does(square):
    def distances(x, y):
        return square(x).sum(1)[:, None] - 2 * x @ y.T + square(y).sum(1)

    assert error(*both(distances, X + 30, W + 30)) < 0.001
