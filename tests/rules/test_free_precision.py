"""Where f32 costs nothing, a rule makes the result right."""

import jax
import jax.numpy as jnp
import pytest
from judged import F32, both, lowered

from support import BF16, error, f64, normal

X, W = normal(256, 64), normal(64, 64, seed=1) / 8


def codes(fun, *args, **fields):
    decisions = lowered(fun, **fields).report(*args).decisions
    return [each.code for each in decisions if each.stage == "bf16-autocast"]


def depth_map(w, images):
    return jax.lax.conv(jnp.abs(images) + 300, w, (1, 1), "VALID")


HEAD = W[:, :3] - W[:, :3].mean(0)


@pytest.mark.parametrize(
    ("fun", "w", "x"),
    [
        (lambda w, x: (jnp.tanh(x) + 300) @ w, HEAD, X),
        (lambda w, x: w.T @ (jnp.tanh(x) + 300).T, HEAD[:, :1], X),
        (depth_map, HEAD.T.reshape(3, 16, 2, 2), X.reshape(16, 16, 8, 8)),
    ],
)
def test_a_last_matmul_with_few_outputs_is_exact(fun, w, x):
    assert error(*both(fun, w, x)) < 1e-3 and codes(fun, w, x) == ["few-outputs"]
    assert error(*both(fun, w, x, narrow=("matmul#0", "conv#0")[fun is depth_map])) > 0.1


def test_a_bottleneck_a_few_rows_and_a_gradient_are_narrowed():
    assert codes(lambda w, x: jnp.tanh(jnp.tanh(x) @ w[:, :8]) @ w[:8], W, X) == ["narrowed"] * 2
    assert codes(lambda w, x: jnp.tanh(x[:4]) @ w, W, X) == ["narrowed"]
    gradient = jax.grad(lambda w, x: jnp.tanh(jnp.tanh(x) @ w[:, :8]).sum())
    assert codes(gradient, W, X) == ["few-outputs", "narrowed"]


def discriminant(x, w):
    c = x @ w
    return c[:, 1] ** 2 - 4 * c[:, 0] * c[:, 2]


def area_of_a_triangle(x, w):
    edges = (x @ w)[:, :4].reshape(-1, 2, 2)
    return edges[:, 0, 0] * edges[:, 1, 1] - edges[:, 0, 1] * edges[:, 1, 0]


def corner_response(x, w):
    slopes = x.reshape(-1, 32, 2) * 0.01 + (x @ w)[:, :32, None]
    tensor = slopes.mT @ slopes
    return tensor[:, 0, 0] * tensor[:, 1, 1] + -(tensor[:, 0, 1] ** 2)


@pytest.mark.parametrize(
    ("fun", "scales"),
    [(discriminant, [1, 2, 1]), (area_of_a_triangle, [1, 2, 3, 6]), (corner_response, [1])],
)
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_determinant_is_exact(fun, scales, dtype):
    w = W[:, :1] * jnp.resize(jnp.array(scales), 64) + W / 100
    assert error(*both(fun, X.astype(dtype), w.astype(dtype))) < 0.03


def residual_variance(z, y):
    return y.T @ y - jnp.linalg.solve(z.T @ z, z.T @ y).T @ (z.T @ y)


def unexplained_energy(z, y):
    scores = jnp.linalg.qr(z)[0].T @ y
    return -(scores.T @ scores) + y.T @ y


def known_weights(z, y):
    return jnp.einsum("ni,nj->ij", y, y) / 256 - W[:16].T @ (z.T @ y) / 256


@pytest.mark.parametrize("fun", [residual_variance, unexplained_energy, known_weights])
def test_what_a_fit_leaves_of_a_square_is_exact(fun):
    assert error(*both(fun, X[:, :16], X[:, :16] @ W[:16] + normal(256, 64, seed=2) / 200)) < 0.01


def test_a_rotation_an_orthogonalization_and_a_style_loss_are_narrowed():
    def rotation(x, w):
        q, angles = x @ w, jnp.arange(256.0)[:, None] * jnp.ones(32)
        return q[:, :32] * jnp.cos(angles) - q[:, 32:] * jnp.sin(angles)

    def orthogonalization(x, _):
        gram = x @ x.T
        return (2 * (gram @ gram) - 4.7 * gram) @ x

    def style(x, w):
        return x.T @ x - w.T @ w

    for fun in (rotation, orthogonalization, style):
        assert set(codes(fun, X, W)) == {"narrowed"}


@pytest.mark.parametrize(
    "fun",
    [
        lambda x, w: (x @ w).astype(F32),
        lambda x, w: (x @ w + w[0]).T.astype(F32)[:9] / 3,
        lambda x, w: (x.astype(F32) * 300 + 1e5).astype(x.dtype).astype(F32),
    ],
)
def test_a_result_is_not_rounded_on_its_way_to_f32(fun):
    assert error(*both(fun, X.astype(BF16), W.astype(BF16))) < 1e-5


def test_an_argument_that_is_rounded_and_returned_stays_rounded():
    got, _ = both(lambda x: x.astype(BF16).astype(F32), X)
    assert (f64(got) == f64(X.astype(BF16))).all()
