"""--check runs the module before and after the passes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from check_corpus import relative_errors
from jax import export
from opt_runner import attempt, opt, the_error
from opt_samples import FORCED, MATMUL, SGD_HLO, matmul_as

X, W = (np.random.default_rng(0).normal(size=s).astype(np.float32) for s in [(8, 64), (64, 16)])


def errors(run):
    rows = [line.split() for line in run.text.splitlines()[1:]]
    return {" ".join(row[:-3]): float(row[-2]) for row in rows}


def serialized(fun, *args, **options):
    return bytes(export.export(jax.jit(fun), **options)(*args).serialize())


@pytest.mark.parametrize("kind", ["mlir", "hlo", "jax-export"])
def test_random_inputs_are_seeded_and_show_the_error_of_bf16(kind):
    run = opt(FORCED, "--check", stdin=matmul_as(kind))
    assert 1e-3 < errors(run)["result 0"] < 5e-3
    assert run.text == opt(FORCED, "--check", stdin=MATMUL).text


def test_an_unchanged_module_has_no_error():
    assert errors(opt("--bf16-pipeline=matmul=off", "--check", stdin=MATMUL)) == {"result 0": 0}


def test_the_output_is_written_only_within_the_tolerance(tmp_path):
    output = tmp_path / "narrow.mlir"
    run = attempt(FORCED, "--check", "--tolerance=1e-5", "-o", output, stdin=MATMUL)
    assert run.status == 1
    assert "FAILED" in run.text
    assert "past the tolerance of 1e-05" in run.messages
    assert not output.exists()
    opt(FORCED, "--check", "-o", output, stdin=MATMUL)
    assert output.read_text() == opt(FORCED, stdin=MATMUL).text


def test_given_inputs_give_the_error_that_numpy_computes(tmp_path):
    x, w = (array.astype(jnp.bfloat16).astype(np.float64) for array in (X, W))
    expected = np.linalg.norm(x @ w - X @ W) / np.linalg.norm(X @ W)
    data = serialized(lambda x, unused, w: {"y": x @ w}, X, 0, W)
    for arrays, named in [((X, W), {}), ((X, 0, W), {}), ((), {"w": W, "x": X})]:
        np.savez(tmp_path / "inputs.npz", *arrays, **named)
        run = opt(FORCED, "--check", "--inputs", tmp_path / "inputs.npz", stdin=data)
        assert errors(run) == {"result['y']": pytest.approx(expected, rel=1e-2)}


def test_bf16_inputs_survive_numpy_savez(tmp_path):
    logits = X.astype(jnp.bfloat16)
    np.savez(tmp_path / "inputs.npz", logits)
    data = serialized(jax.nn.softmax, logits)
    (error,) = errors(opt("--check", "--inputs", tmp_path / "inputs.npz", stdin=data)).values()
    assert 0 < error < 2e-2


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ((X,), "takes 2 arrays, and this file has 1"),
        ((W, X), "is float32 of shape (64, 16), but argument 0 is tensor<8x64xf32>"),
        ((X.astype(str), W), "but argument 0 is"),
        ((X.astype(object), W), "cannot read the inputs"),
        (None, "not an .npz file"),
    ],
)
def test_inputs_that_do_not_fit(tmp_path, arrays, cause):
    path = tmp_path / "inputs.npz"
    if arrays:
        np.savez(path, *arrays)
    else:
        path.write_text("1, 2")
    assert cause in the_error(attempt("--check", "--inputs", path, stdin=MATMUL))


def test_dynamic_shapes_and_several_platforms():
    batch = jax.ShapeDtypeStruct(export.symbolic_shape("2 * b, 64"), np.float32)
    data = serialized(lambda x, w: (x @ w).reshape(-1, 32), batch, W, platforms=["tpu", "cpu"])
    (error,) = errors(opt(FORCED, "--check", stdin=data)).values()
    assert 1e-3 < error < 5e-3


def test_a_sharded_module():
    mesh = jax.sharding.Mesh(jax.devices()[:4], "k")
    product = jax.shard_map(
        lambda x, w: jax.lax.psum(x @ w, "k"),
        mesh=mesh,
        in_specs=(jax.P(None, "k"), jax.P("k")),
        out_specs=jax.P(),
    )
    text = jax.jit(product).lower(X, W).as_text()
    (error,) = errors(opt(FORCED, "--check", stdin=text)).values()
    assert 1e-3 < error < 5e-3


def test_it_is_the_decorators_judge(tmp_path):
    def wander(x, w):
        return jax.lax.fori_loop(0, 200, lambda _, x: jnp.tanh(3 * x @ w), x), x @ w

    def beside_a_huge_sibling(x, w):
        return (x + 300) @ (w - w.mean(0)), 1e6 * x

    w = np.random.default_rng(1).normal(size=(64, 64)).astype(np.float32) / 8
    np.savez(tmp_path / "inputs.npz", X, w)
    words = FORCED, "--check", "--inputs", tmp_path / "inputs.npz"
    chaotic = opt(*words, stdin=serialized(wander, X, w))
    assert [line.split()[-1] for line in chaotic.text.splitlines()[1:]] == ["unjudged", "ok"]
    assert attempt(*words, stdin=serialized(beside_a_huge_sibling, X, w)).status == 1


def test_a_changed_signature():
    step, new = errors(opt("--bf16-store-state", "--check", stdin=SGD_HLO)).values()
    assert step == 0
    assert 1e-3 < new < 1e-2


def test_a_module_that_cannot_run_here():
    text = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %0 = stablehlo.custom_call @absent_kernel(%x) : (tensor<4xf32>) -> tensor<4xf32>
      return %0 : tensor<4xf32>
    }"""
    message = the_error(attempt("--check", stdin=text))
    assert "the original module does not run here" in message
    assert "absent_kernel" in message


def test_results_that_are_not_finite_get_a_warning():
    data = serialized(lambda x: jnp.log(-jnp.abs(x)), X)
    assert "warning: the original gives NaN" in opt("--check", stdin=data).messages


def test_the_error_of_indices_is_the_share_that_differ():
    assert relative_errors([np.array([1, 2, 3, 4])], [np.array([1, 2, 3, 900])]) == [0.25]


def test_the_error_of_each_kind_of_result():
    before = [
        np.array([3.0, 4]),
        np.zeros(2),
        np.array([np.nan, 1]),
        np.ones(1),
        np.array([np.inf]),
    ]
    after = [np.array([3.0, 5]), np.array([0, 1e-3]), before[2], np.array([np.nan]), before[4]]
    assert relative_errors(before, after) == pytest.approx([0.2, 0.2, 0, np.inf, 0])
