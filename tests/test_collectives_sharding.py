"""Collectives that automatic sharding adds, counted in the compiled HLO on 8 devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.models.sharded_models import LAYOUTS, sharded_model, wire_bytes
from bf16lower import Policy, precision_lower
from bf16lower_passes.declarations import Collectives
from bf16lower_passes.pipeline import run_passes
from test_collectives import BOTH, FAST, Run, error, grid, normal


def put(x, *spec, mesh=None):
    return jax.device_put(x, NamedSharding(mesh or grid(4, 2), P(*spec)))


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


class Comparison(Run):
    def __init__(self, fun, *args, policy=None, **options):
        super().__init__(fun, *args, policy=policy, **options)
        original = jax.jit(fun, **options).lower(*args).compile(FAST)
        self.expected = original(*args)
        self.ratio = self.sent.total() / wire_bytes(original.as_text()).total()
        self.error = error(flat(self.result), flat(self.expected))
        for ours, theirs in zip(*map(jax.tree.leaves, (self.result, self.expected)), strict=True):
            assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)


@pytest.mark.parametrize(
    ("layout", "matmul"), [*((layout, "auto") for layout in LAYOUTS[:4]), (LAYOUTS[4], "all")]
)
@pytest.mark.slow
def test_a_transformer_sends_half_the_bytes(layout, matmul):
    model = sharded_model(layout, layers=1, width=64, vocabulary=128, batch=8, length=16)
    policy = Policy(matmul=matmul, min_collective_bytes=4096)
    run = Comparison(model.gradient, model.params, model.tokens, policy=policy)
    assert run.ratio < 0.55 and 1e-4 < run.error < 2e-2
    assert sum(d.bytes_after for d in run.decisions) == pytest.approx(run.sent.total(), rel=0.1)


def mlp_step(w, v, x):
    def loss(w, v):
        return jnp.mean(jnp.square(jnp.tanh(x @ w) @ v))

    gradients = jax.grad(loss, (0, 1))(w, v)
    return w - 1e-4 * gradients[0], v - 1e-4 * gradients[1], gradients


@pytest.mark.parametrize("matmul", ["off", "all"])
def test_fsdp_casts_weights_before_the_gather_and_keeps_the_masters_exact(matmul):
    w, v = (put(normal(128, 128, seed=seed) / 11, BOTH) for seed in (1, 2))
    run = Comparison(mlp_step, w, v, put(normal(2048, 128), BOTH), policy=Policy(matmul=matmul))
    assert run.sent == {"u16": 4 * 0.875 * 2 * w.size}  # Two gathers and two scatters.
    assert error(flat(run.result[:2]), flat(run.expected[:2])) < 1e-6
    assert error(flat(run.result[2]), flat(run.expected[2])) < 1e-2


@pytest.mark.parametrize("is_fsdp", [False, True])
def test_explicit_axes(is_fsdp):
    mesh = jax.make_mesh((8,), ("a",), (AxisType.Explicit,))

    def loss(w, table, ids):
        x = jax.reshard(table, P()).at[ids].get(out_sharding=P("a"))
        return jnp.mean(jnp.tanh(x @ jax.reshard(w, P())))

    spec = ["a"] * is_fsdp
    weights = [put(normal(128, 128, seed=seed) / 11, *spec, mesh=mesh) for seed in (1, 2)]
    with jax.set_mesh(mesh):
        ids = put(np.arange(4096, dtype=np.int32) % 128, "a", mesh=mesh)
        run = Comparison(jax.grad(loss, (0, 1)), *weights, ids)
    assert run.sent == {"u16": 4 * 0.875 * 2 * 128 * 128} and run.error < 1e-2


@pytest.mark.parametrize("groups", [1, 64])
def test_the_weight_gradient_of_a_convolution(groups):
    def loss(kernel, images):
        maps = lax.conv_general_dilated(images, kernel, (1, 1), "SAME", feature_group_count=groups)
        return jnp.mean(jnp.tanh(maps))

    args = put(normal(64, 64 // groups, 3, 3) / 20), put(normal(8, 64, 4, 4), BOTH)
    run = Comparison(jax.grad(loss), *args, policy=Policy(min_collective_bytes=1024))
    assert run.ratio == 0.5 and run.error < 5e-3


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_a_table_whose_rows_are_split_with_ids_out_of_range(mode):
    def lookup(table, ids, w):
        rows = table.at[ids].get(mode=mode, fill_value=0)
        return rows @ w, jnp.ones_like(table).at[ids].add(rows * 1e-3, mode=mode)

    ids = np.random.default_rng(0).integers(-5000, 5000, 6144, np.int32)
    args = put(normal(4096, 16), "b"), put(ids, "a"), put(normal(16, 16))
    run = Comparison(lookup, *args, out_shardings=(args[1].sharding, args[0].sharding))
    assert error(run.result[0], run.expected[0]) < 3e-3
    assert error(run.result[1] - 1, run.expected[1] - 1) < 5e-3  # The ones were not rounded.
    assert {d.op for d in run.decisions if d.action == "compressed"} == {
        "all_reduce for gather",
        "all_reduce for scatter",
    }
    assert run.ratio <= 0.55


def test_a_sum_that_is_scattered_along_one_axis_and_replicated_along_another():
    x = put(normal(8, 202, 101), BOTH)
    run = Comparison(
        lambda x: x.sum(0).T, x, out_shardings=put(normal(101, 202), None, "b").sharding
    )
    assert error(run.result, np.asarray(x).sum(0).T) < 3e-3
    assert run.sent == {"u16": pytest.approx(2 * (7 + 3) * 202 * 101 / 8, rel=1e-3)}


@pytest.mark.parametrize("spec", [(), ("b",), ("b", "a"), (None, BOTH)])
def test_gpus_scatter_a_sum_with_their_own_collectives(spec):
    x = put(normal(8, 512, 256), BOTH)
    options = {"out_shardings": put(normal(512, 256), *spec).sharding}
    run = Run(lambda x: x.sum(0), x, target="gpu", **options)
    assert 1e-4 < error(run.result, np.asarray(x).sum(0)) < 5e-3 and "all-to-all" not in run.hlo


def test_a_small_batch_travels_in_place_of_large_weights():
    w, x = put(normal(512, 512), BOTH), put(normal(8, 512), BOTH)
    run = Comparison(jnp.matmul, x, w, out_shardings=x.sharding, policy=Policy(matmul="off"))
    assert run.sent.total() < 2 * x.nbytes and run.error < 1e-6


def test_in_a_scan_over_layers():
    def loss(weights, x):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, weights)[0].sum()

    args = put(normal(3, 128, 128) / 11, None, BOTH), put(normal(2048, 128), BOTH)
    run = Comparison(jax.grad(loss), *args)
    assert run.ratio <= 0.5 and run.error < 1e-2


def test_automatic_axes_inside_a_shard_map():
    def body(x, w):
        return lax.psum(x @ w, "a")

    options = {"in_specs": (P("a"), P()), "out_specs": P(), "axis_names": {"a"}}
    args = put(normal(512, 64), "a", "b"), put(normal(64, 128), "b")
    run = Comparison(jax.shard_map(body, mesh=grid(4, 2), **options), *args)
    assert run.ratio <= 0.5 and run.error < 5e-3


def test_what_must_stay_exact_does():
    def fun(x, y, z, w, ids):
        chosen = jax.nn.one_hot(ids, 128)
        return {
            "counts": chosen.T @ chosen,
            "every bit": jnp.dot(x.T, y, precision="highest"),
            "factorized": jnp.linalg.cholesky(x.T @ x),
            "smaller": jnp.mean(x * y),
            "only moved": lax.with_sharding_constraint(z, NamedSharding(grid(4, 2), P())),
            "state": lax.with_sharding_constraint(w * 0.99, NamedSharding(grid(4, 2), P())),
        }

    args = [put(normal(n, 128, seed=n), BOTH) for n in (2048, 2048, 256, 128)]
    run = Comparison(fun, *args, put(np.arange(2048, dtype=np.int32) % 3, BOTH))
    jax.tree.map(np.testing.assert_array_equal, run.result, run.expected)
    assert {decision.action for decision in run.decisions} == {"kept"}
    assert {why for why in run.result for d in run.decisions if why in d.reason} == set(run.result)


def test_nan_on_one_device_reaches_every_device():
    x = normal(64, 128)
    x[-1, 3] = np.nan
    run = Run(lambda x: x.T @ x, put(x, BOTH))
    for shard in run.result.addressable_shards:
        np.testing.assert_array_equal(np.isnan(shard.data), np.isnan(x.T @ x))
    assert set(run.sent) == {"u16"}


def test_an_accelerator_is_left_to_hoist_a_sum_that_a_loop_only_accumulates():
    def accumulate(batches):
        return lax.scan(
            lambda total, x: (total + x.T @ x / 4, None), jnp.zeros((128, 128)), batches
        )

    batches = put(normal(4, 64, 128), None, BOTH)
    actions = {
        target: [d.action for d in report.decisions if d.stage == "bf16-collectives"]
        for target in ("cpu", "gpu")
        for report in [precision_lower(accumulate, target=target).report(batches)]
    }
    assert actions == {"cpu": ["compressed"], "gpu": ["kept"]}


def test_nothing_is_planned_from_only_some_of_the_shardings():
    w, x = put(normal(128, 128), BOTH), put(normal(2048, 128), BOTH)
    inner = precision_lower(lambda w, x: x.T @ (x @ w), Policy(matmul="off"))
    compiled = jax.jit(lambda w, x: inner(w, jnp.tanh(x))).lower(w, x).compile(FAST)
    assert set(wire_bytes(compiled.as_text())) == {"f32"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_second_run_changes_nothing(layout):
    model = sharded_model(layout, layers=1, width=64, vocabulary=128, batch=8, length=16)
    module = jax.jit(model.gradient).lower(model.params, model.tokens).compiler_ir()
    passes = [Collectives(min_collective_bytes=4096)]
    once = run_passes(module, passes)
    assert once.changed and not run_passes(once.module, passes).changed


@pytest.mark.parametrize("shape", [(1, 1), (8, 1)])
def test_an_axis_of_size_one_changes_nothing(shape):
    mesh = jax.make_mesh(shape, BOTH, (AxisType.Auto,) * 2)
    args = [put(normal(256, 256), "b", mesh=mesh)] * 3
    outcome = run_passes(jax.jit(mlp_step).lower(*args).compiler_ir(), [Collectives()])
    assert not outcome.changed and not outcome.decisions


@pytest.mark.parametrize(
    "fun",
    [
        lambda w, z: jax.vmap(lambda g: w - 1e-4 * g)(z).mean(0),
        lambda w, z: jax.nn.softmax(z.sum(0)),
        lambda w, z: w[z.sum(0).argsort()],
        lambda w, z: z - z.mean(0),
        lambda w, z: z.mean(0) - (z + 0.1).mean(0),
    ],
    ids=["averaged weights", "scores", "a ranking", "centring", "two means"],
)
def test_a_sum_whose_error_would_be_magnified_stays_exact(fun):
    run = Comparison(fun, normal(32768), put(280 + normal(8, 32768), BOTH))
    assert run.error < 1e-6 and "u16" not in run.sent
