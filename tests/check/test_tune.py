"""`compare` and `tune`."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bf16lower import Policy, compare, precision_lower, tune
from support import ALL, BF16, decisions, error, normal, same_bits

pytestmark = pytest.mark.checked

W, X = normal(64, 64) / 8, normal(32, 64, seed=1)


def test_compare_gives_each_results_error_by_its_path():
    def fun(w, x):
        return {"product": x @ w, "same": x + 1, "zero": (x @ w - (x @ w).mean(0)).sum(0)}

    comparison = compare(fun, W, X, policy=ALL)
    errors = {result.path: result.error for result in comparison.results}
    expected = error(precision_lower(fun, ALL)(W, X)["product"], X @ W)
    assert errors["result['product']"] == pytest.approx(expected) == comparison.error
    assert errors["result['same']"] == 0 and errors["result['zero']"] < 1e-3
    assert comparison.speedup > 0 and comparison.memory_ratio > 0
    assert "result['product']" in str(comparison) and "memory" in str(comparison)


def test_compare_counts_new_infinities():
    comparison = compare(jnp.matmul, X * 1e6, W, policy=Policy("float16", "all"))
    (result,) = comparison.results
    assert result.new_nans + result.new_infinities > 0 and comparison.error == np.inf


def test_compare_consumes_nothing_and_leaves_the_counter():
    step, w = (
        precision_lower(lambda w, n: w + n / 1024, donate_argnums=0, static_argnums=1),
        W.astype(BF16),
    )
    assert compare(step, w, 1).error > 0
    assert not w.is_deleted() and step.rounding_step == 0


def deep(layers, x):
    for w, shift in layers:
        x = x + 0.1 * jnp.tanh((x + shift) @ w - shift * w.sum(0))
    return x


def layers(count, bad):
    return [(normal(64, 64, seed=n) / 8, jnp.float32(300 * (n in bad))) for n in range(count)]


def test_tune_keeps_the_badly_conditioned_layers_in_few_compiles(compiles, capsys):
    params = layers(50, {13, 37})
    compiles.clear()
    policy = tune(deep, params, X, tolerance=0.005, policy=ALL)
    assert len(compiles) <= 12 and "tune" in capsys.readouterr().err
    assert policy == Policy(matmul="all", keep=("matmul#13", "matmul#37"))
    assert error(precision_lower(deep, policy)(params, X), jax.jit(deep)(params, X)) <= 0.005


def test_tune_reaches_matmuls_in_loops_with_the_users_metric():
    def scanned(params, x):
        return deep(params[1:], jax.lax.fori_loop(0, 2, lambda _, x: deep(params[:1], x), x))

    def worst(a, b):
        return abs(a - b).max()

    assert tune(scanned, layers(3, {0}), X, tolerance=0.01, policy=ALL, metric=worst).keep == (
        "matmul#0",
    )
    assert tune(scanned, layers(3, ()), X, tolerance=0.01, policy=ALL, metric=worst) == ALL


def exact(array):
    return array.astype(BF16).astype(jnp.float32)


def test_tune_blames_the_matmul_whose_stored_result_is_the_cause():
    def loss(v, x, w, u):  # The first product's mean is far larger than its spread.
        return jnp.tanh(jax.nn.standardize(x @ w, algorithm="stable") @ v / 16 @ u / 16).sum()

    x, w = exact(jnp.abs(normal(256, 256))), exact(1 + 0.05 * normal(256, 256, seed=1))
    args = normal(256, 256, seed=2), x, w, normal(256, 256, seed=3)
    # Or a CPU may skip the rounding of a result that is widened at once.
    strict = jax.jit(jax.grad(loss), compiler_options={"xla_allow_excess_precision": False})
    assert compare(strict, *args, policy=ALL).error > 0.05
    assert tune(strict, *args, tolerance=0.02, policy=ALL).keep == ("matmul#0",)


def test_tune_blames_the_stack_that_a_scan_saves():
    def stacked(x, w, v):  # The stack's mean is far larger than its spread.
        hidden = jax.lax.map(lambda x: jnp.tanh(x @ w) + 100, x)
        return jnp.tanh(jax.nn.standardize(hidden, algorithm="stable") @ v / 16).sum()

    gradient = jax.grad(stacked, 2)
    args = exact(normal(2, 256, 256)), exact(normal(256, 256, seed=1) / 16), normal(256, 256)
    (kept,) = tune(gradient, *args, tolerance=0.02, policy=ALL).keep
    assert kept.startswith("dynamic_update_slice#")


@pytest.mark.parametrize("is_automatic", [False, True])
def test_tune_finds_the_sum_whose_wire_is_the_cause(is_automatic):
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    parts = normal(4, 128, 128)
    cancelling = parts + 1000 * jnp.float32([1, -1, 1, -1])[:, None, None]
    args = jax.device_put((parts, cancelling), jax.NamedSharding(mesh, jax.P("d")))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P())
    def explicit(a, b):
        return jax.lax.psum(a, "d"), jax.lax.psum(b, "d")

    fun = (lambda a, b: (a.sum(0), b.sum(0))) if is_automatic else explicit
    policy = tune(fun, *args, tolerance=0.01)
    assert policy.keep == ("reduce#1" if is_automatic else "all_reduce#1",)
    report = precision_lower(fun, policy).report(*args)
    assert len(decisions(report, "compressed")) == len(decisions(report, "kept")) == 1


def test_tune_says_when_it_cannot_meet_the_tolerance():
    with pytest.raises(ValueError, match=r"best error reached is 0\.00\d"):
        tune(lambda w, x: jax.nn.softmax((x @ w).astype(BF16)), W, X, tolerance=1e-9, policy=ALL)
    with pytest.raises(TypeError, match="one number"):
        tune(jnp.matmul, X, W, tolerance=0, policy=ALL, metric=jnp.subtract)


def test_a_saved_policy_means_the_same_in_a_new_process_at_any_batch_size_and_in_the_tool(tmp_path):
    params, policy = layers(3, {1}), Policy(matmul="all", keep=("matmul#1",))
    policy.save(tmp_path / "policy.json")
    script = (
        "import sys; sys.path[:] = sys.argv[2:]; import numpy as np, test_tune as t;"
        "f = t.precision_lower(t.deep, t.Policy.load(sys.argv[1] + '/policy.json'));"
        "np.save(sys.argv[1] + '/result', f(t.layers(3, {1}), t.X))"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path, *sys.path], check=True)
    assert same_bits(np.load(tmp_path / "result.npy"), precision_lower(deep, policy)(params, X))
    report = precision_lower(deep, policy, target="gpu").report(params, X[:8])
    assert [decision.id for decision in decisions(report, "kept")] == ["matmul#1"]
    (tmp_path / "model").write_bytes(jax.export.export(jax.jit(deep))(params, X[:8]).serialize())
    flags = ["--bf16-pipeline", "--policy", str(tmp_path / "policy.json"), "--report=json"]
    from_tool = subprocess.run(
        [sys.executable, "-m", "bf16lower_tools", tmp_path / "model", *flags],
        check=True,
        capture_output=True,
    )
    made = [
        [(d.id, d.action, d.flops) for d in r.decisions]
        for r in (report, report.from_json(from_tool.stdout))
    ]
    assert made[0] == made[1]
