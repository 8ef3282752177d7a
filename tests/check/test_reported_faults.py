"""Programs written from public bug reports about precision. Each is right, or warns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from outcomes import Program, narrow

from support import error, f64, normal

pytestmark = pytest.mark.checked

F32 = jnp.float32


def misordered(got, want):
    """The share of pairs that tie, or come in the other order."""
    got, want = (np.sign(f64(x)[:, None] - f64(x)) for x in (got, want))
    return np.mean(got != want)


def worst(got, want):
    return np.abs(f64(got) - f64(want)).max()


def saturated_reranker():
    """ggozad/haiku.rag, pull 529: every relevant passage scores exactly 1."""

    def scores(hidden, head):
        return jax.nn.sigmoid(jnp.tanh(hidden) @ head + 8)

    return Program(scores, narrow(normal(100, 64), normal(64, seed=1) / 6), misordered, 0.1)


def timestep_in_the_models_dtype():
    """utensils/mold, issue 786: step 937 reaches the embedding as 936."""

    def embedding(w, steps):
        angles = steps.astype(w.dtype).astype(F32)[:, None] * 1e4 ** -jnp.linspace(0, 1, 32)
        return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], 1).astype(w.dtype) @ w

    return Program(embedding, (*narrow(normal(64, 64) / 8), jnp.array([999, 937, 833, 625])))


def token_counts_of_experts():
    """NVIDIA/Megatron-LM, pull 7081: rounded totals send an expert's bias the wrong way."""

    def direction(counts):
        totals = counts.sum(0)
        return jnp.sign(totals.mean() - totals)

    counts = jnp.round(200 + 4 * normal(64, 128))
    return Program(direction, narrow(counts), lambda got, want: np.mean(f64(got) != want))


def bias_of_experts():
    """NVIDIA/Megatron-LM, issue 1482: steps of 0.001 are lost on a bf16 bias."""

    def drive(fun, start, loads):
        bias = start
        for _ in range(200):
            bias = fun(bias, loads)
        return f64(bias) - f64(start)

    def update(bias, loads):
        return bias + 1e-3 * jnp.sign(loads.mean() - loads).astype(bias.dtype)

    loads = jnp.arange(256) % 7 * 2
    return Program(update, (*narrow(1 + normal(256) / 8), loads), limit=0.25, drive=drive)


def yes_minus_no():
    """RBLN-SW/vllm-rbln, pull 846: two large logits are rounded apart, then subtracted."""

    def margin(hidden, head):
        logits = hidden @ head
        return logits[:, 3] - logits[:, 5]

    hidden, head = normal(64, 128) + 1, normal(128, 256, seed=1) / 100 + 0.15
    return Program(margin, narrow(hidden, head), limit=0.1)


def gradient_of_repeated_biases():
    """NVIDIA-NeMo/Automodel, pull 3387: thousands of rows are added into one expert's in bf16."""

    def loss(biases, experts, x):
        return jnp.square(x + biases[experts]).astype(F32).sum()

    biases, x = narrow(normal(8, 64) / 8 + 1, normal(4096, 64, seed=1))
    return Program(jax.grad(loss), (biases, (jnp.arange(4096) % 50 == 0) * 3, x))


def rotated_mesh():
    """pytorch/pytorch, issue 61890: a face that is far from the origin comes out deformed."""

    def edges(vertices):
        return np.diff(f64(vertices), axis=0)

    rotation = jnp.linalg.qr(normal(3, 3))[0]
    mesh = jnp.cumsum(normal(2048, 3, seed=1) / 100, 0) + 30
    return Program(lambda a, b: a @ b, (mesh, rotation), lambda *pair: error(*map(edges, pair)))


def tokens_of_a_series():
    """amazon-science/chronos-forecasting, pull 197: scaling in bf16 picks the wrong bins."""

    def tokens(series):
        scaled = series / jnp.abs(series).mean(1, keepdims=True)
        edges = jnp.linspace(-15, 15, 4093).astype(series.dtype)
        return jnp.searchsorted(edges, scaled)

    return Program(tokens, narrow(5 + 3 * normal(8, 128)), lambda a, b: np.mean(a != b), 0.2)


def rotary_frequencies():
    """huggingface/transformers, issue 25681: the frequencies are cast with the model."""

    def rotate(x):
        frequencies = (1e4 ** -(jnp.arange(16) / 16)).astype(x.dtype)
        angles = jnp.arange(len(x), dtype=x.dtype)[:, None] * frequencies
        return x[:, :16] * jnp.cos(angles) - x[:, 16:] * jnp.sin(angles)

    return Program(rotate, narrow(normal(2048, 32)))


def pressure_in_the_wrong_order():
    """ecmwf/WeatherGenerator, issue 2046: a field gets its units back before it is widened."""

    def pressure(hidden, head):
        return (hidden @ head * 300 + 101_325).astype(F32)

    def anomalies(got, want):
        return error(f64(got) - 101_325, f64(want) - 101_325)

    return Program(pressure, narrow(normal(64, 64), normal(64, 32, seed=1) / 8), anomalies, 0.1)


@pytest.mark.parametrize(
    "make",
    [
        *(saturated_reranker, timestep_in_the_models_dtype, token_counts_of_experts),
        *(bias_of_experts, yes_minus_no, gradient_of_repeated_biases, rotated_mesh),
        *(tokens_of_a_series, rotary_frequencies, pressure_in_the_wrong_order),
    ],
)
def test_it_is_right_or_loud(make):
    is_right, said = make().outcome()
    assert is_right or said
