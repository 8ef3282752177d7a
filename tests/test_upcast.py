import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from benchmarks.models import transformer
from bf16lower import Policy, keep_f32, precision_lower, to_bf16
from support import BF16, dot_operands, error, f64, gpu_text, normal, same_bits

CLASSES = 50257
integer_loss = optax.softmax_cross_entropy_with_integer_labels


def test_a_confident_loss_is_not_zero():
    logits = jnp.array([20, 14, 13], BF16)
    assert jax.jit(integer_loss)(logits, 0) == 0
    assert float(precision_lower(integer_loss)(logits, 0)) == pytest.approx(0.003385, rel=2**-8)


def test_a_loss_that_the_program_widens_is_never_rounded():
    wide = precision_lower(lambda x: integer_loss(x, jnp.array(0)).astype(jnp.float32))
    assert wide(jnp.zeros(CLASSES, BF16)) == pytest.approx(10.8249, abs=1e-4)


def test_many_additions_into_one_cell():
    gradient = jax.grad(lambda table, ids: table[ids].astype(jnp.float32).sum())
    assert precision_lower(gradient)(jnp.zeros(8, BF16), jnp.zeros(4096, int))[0] == 4096


def test_accumulation_in_a_loop():
    def total(terms):
        return lax.scan(lambda c, x: (c + x, None), jnp.zeros((), BF16), terms)[0]

    def nested(terms):
        def add_row(c, row):
            return lax.scan(lambda c, x: (c + x, None), c, row)[0], None

        return lax.scan(add_row, jnp.zeros((), BF16), terms.reshape(512, 2))[0]

    for fun in (total, nested):
        assert precision_lower(fun)(jnp.full(1024, 0.01, BF16)) == 10.25


def test_running_sums():
    result = precision_lower(jnp.cumsum)(jnp.ones(2048, BF16))
    assert same_bits(result, jnp.arange(1.0, 2049).astype(BF16))


@pytest.mark.parametrize(
    "fun",
    [
        jnp.linalg.cholesky,
        lambda a: abs(jnp.linalg.qr(a)[1]),
        lambda a: jnp.linalg.eigh(a)[0],
        lambda a: jnp.linalg.svd(a)[1],
        lambda a: jnp.linalg.solve(a, a[::-1]),
        lambda a: abs(jnp.fft.rfft(a)),
    ],
)
def test_ops_with_no_bf16_kernel(fun):
    matrix = jnp.array([[4, 2], [2, 10]], BF16)
    result = precision_lower(fun)(matrix)
    assert result.dtype == BF16
    np.testing.assert_allclose(f64(result), fun(matrix.astype(jnp.float32)), rtol=2**-8, atol=1e-6)


def test_a_function_traced_wide_returns_only_its_state_in_bf16():
    def step(w, x):
        spectrum = abs(jnp.fft.rfft(w, 14))
        return w - 0.01 * spectrum * x, spectrum

    w, spectrum = precision_lower(step)(jnp.ones(8, BF16), jnp.ones(8))
    assert (w.dtype, spectrum.dtype) == (BF16, jnp.float32)


def test_a_function_that_cannot_be_traced_at_all_raises_its_first_error():
    with pytest.raises(TypeError, match="bfloat16"):
        precision_lower(lambda x: lax.add(x, jnp.int32(1)))(jnp.ones((), BF16))


def test_gumbel_noise_has_a_tail():
    logits = jnp.full(1000, -9, BF16).at[0].set(0)
    draw = precision_lower(lambda key, x: jax.random.categorical(key, x, shape=(12000,)))
    assert (draw(jax.random.key(0), logits) != 0).mean() == pytest.approx(0.110, abs=0.01)


def test_a_variance_that_cancels():
    x = (10 + 0.1 * normal(64, 256)).astype(BF16)
    variance = precision_lower(lambda x: (x * x).mean(1) - x.mean(1) ** 2)
    np.testing.assert_allclose(f64(variance(x)), f64(x).var(1), rtol=0.02)


def one_hot(x, y):
    return jax.nn.one_hot(y, CLASSES, dtype=x.dtype)


def picked(x, y):
    return jnp.take_along_axis(x, y[:, None], 1)[:, 0]


def by_hand(x, y):
    shifted = x - x.max(1, keepdims=True)
    return (jnp.log(jnp.exp(shifted).sum(1)) + -picked(shifted, y)).mean()


def masked(x, y):
    weights = jnp.array([1, 0, 3, 1], x.dtype)
    return (integer_loss(x, y) * weights).sum() / weights.sum()


def scanned(x, y):
    def add_row(total, row):
        return total + integer_loss(*row), None

    return lax.scan(add_row, jnp.zeros((), x.dtype), (x, y))[0] / len(y)


SPELLINGS = {
    "integer labels": lambda x, y: integer_loss(x, y).mean(),
    "one-hot": lambda x, y: optax.softmax_cross_entropy(x, one_hot(x, y)).mean(),
    "smoothed": lambda x, y: optax.softmax_cross_entropy(
        x, optax.smooth_labels(one_hot(x, y), 0.1)
    ).mean(),
    "sigmoid": lambda x, y: optax.sigmoid_binary_cross_entropy(x, one_hot(x, y)).mean(),
    "log of softmax": lambda x, y: -jnp.log(picked(jax.nn.softmax(x), y)).mean(),
    "log_softmax, first axis": lambda x, y: -picked(jax.nn.log_softmax(x.T, 0).T, y).mean(),
    "z-loss": lambda x, y: (integer_loss(x, y) + 1e-4 * jax.nn.logsumexp(x, 1) ** 2).mean(),
    "by hand": by_hand,
    "masked": masked,
    "remat": lambda x, y: jax.checkpoint(jax.jit(integer_loss))(x, y).mean(),
    "scan": scanned,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_matches_float64(name):
    both = jax.value_and_grad(SPELLINGS[name])
    lowered, reference = precision_lower(both, target="cpu"), jax.jit(both)
    labels = np.array([0, 7, 50256, 123], np.int32)
    ordinary = normal(4, CLASSES, dtype=BF16)
    for logits in (ordinary, ordinary.at[np.arange(4), labels].set(17)):
        loss, gradient = lowered(logits, labels)
        with jax.enable_x64(True):
            exact_loss, exact_gradient = map(f64, reference(f64(logits), labels))
        assert (loss.dtype, gradient.dtype) == (BF16, BF16)
        assert abs(float(loss) - exact_loss) <= max(1e-5, 2**-8 * exact_loss)
        distance = np.linalg.norm(f64(gradient) - exact_gradient)
        assert distance <= max(1e-5, 0.005 * np.linalg.norm(exact_gradient))
    text = lowered.lower(ordinary, labels).as_text()
    assert not re.search(
        r"stablehlo\.(exponential|log)\w* .*bf16>|applies stablehlo.add.*bf16>", text
    )


def test_labels_out_of_range_give_what_they_gave():
    logits, labels = normal(3, 8, dtype=BF16), jnp.array([-1, 8, -100])
    expected = jax.jit(integer_loss)(logits, labels)
    np.testing.assert_allclose(
        f64(precision_lower(integer_loss)(logits, labels)), f64(expected), 0.02
    )


def test_a_matmul_keeps_bf16_operands_and_hands_over_its_accumulator():
    q, k = (jnp.pad(jnp.array(x, BF16), ((0, 0), (0, 62))) for x in ([[32, 1]], [[32, 0], [32, 3]]))

    def attend(q, k):
        return jax.nn.softmax(q @ k.T)

    np.testing.assert_allclose(f64(precision_lower(attend)(q, k)[0]), [0.0474, 0.9526], rtol=2**-7)
    assert dot_operands(gpu_text(attend, q, k)) == ["bf16"]


def test_a_running_maximum_stays_consistent_with_its_exponentials():
    def log_normalizer(q, keys):
        def block(carry, k):
            top, total = carry
            scores = q @ k.T
            new = jnp.maximum(top, scores.max(1))
            return (new, total * jnp.exp(top - new) + jnp.exp(scores - new[:, None]).sum(1)), None

        start = jnp.full(len(q), -1e4, q.dtype), jnp.zeros(len(q), q.dtype)
        top, total = lax.scan(block, start, keys)[0]
        return (top + jnp.log(total)).astype(jnp.float32)

    args = 4 * normal(16, 64, dtype=BF16), normal(8, 16, 64, seed=1, dtype=BF16)
    exact = log_normalizer(*(x.astype(jnp.float32) for x in args))
    np.testing.assert_allclose(precision_lower(log_normalizer)(*args), exact, atol=1e-3)


def test_a_threshold_from_top_k_still_admits_k():
    def admitted(x, w):
        p = jax.nn.softmax(x @ w)
        return (p >= lax.top_k(p, 2)[0][:, -1:]).sum(1)

    assert (
        precision_lower(admitted)(normal(256, 16, dtype=BF16), normal(16, 8, dtype=BF16)).min() >= 2
    )


def test_plain_code_and_kept_code_stay_bf16():
    x = normal(64, 64, dtype=BF16)
    assert "64xf32" not in gpu_text(lambda x: x + jax.nn.silu(x @ x) * jnp.tanh(x), x)
    assert precision_lower(keep_f32(jax.nn.softmax)).report(x).regions_widened == 0
    assert precision_lower(jax.nn.softmax, Policy(upcast=False)).report(x).regions_widened == 0
    assert precision_lower(jax.nn.softmax).report(x).regions_widened == 1


def test_widen_results_returns_only_what_was_computed_in_f32():
    def both(x):
        return integer_loss(x, jnp.array(0)), x * x

    lowered, x = precision_lower(both, Policy(widen_results=True)), jnp.zeros(CLASSES, BF16)
    loss, squares = lowered(x)
    assert (loss.dtype, squares.dtype) == (jnp.float32, BF16)
    assert loss == pytest.approx(10.8249, abs=1e-4)
    assert lowered.eval_shape(x)[0].dtype == jnp.float32


def test_float16_sums_do_not_overflow():
    mean = precision_lower(lambda x: lax.reduce(x, np.float16(0), lax.add, (0,)) / 4096)
    assert mean(jnp.full(4096, 100, jnp.float16)) == 100


def test_a_bf16_transformer_ends_closer_to_f32(monkeypatch):
    def careless_norm(params, x):
        x = x - x.mean(-1, keepdims=True)
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * params["scale"]

    monkeypatch.setattr(transformer, "layer_norm", careless_norm)
    config = transformer.Config(layers=2, width=64, vocabulary=128, batch=2, length=32)
    params, inputs = to_bf16(transformer.init(config)), transformer.tokens(config)
    exact = jax.jit(transformer.logits)(jax.tree.map(jnp.float32, params), inputs)
    with_pass, without = (
        error(precision_lower(transformer.logits, Policy(upcast=on))(params, inputs), exact)
        for on in (True, False)
    )
    assert with_pass < without
