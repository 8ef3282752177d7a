"""Collectives that a program spells out, executed on 8 devices against float64."""

import functools
import os
import re
import subprocess
import sys
import textwrap
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.models.sharded_models import wire_bytes
from bf16lower import Policy, keep_f32, precision_lower
from bf16lower_passes.targets import HARDWARE
from bf16lower_passes.transforms.collectives import sums as buckets

N = 2**14  # Elements in the smallest f32 array that is compressed.
FAST = {"xla_backend_optimization_level": 0}
BOTH = ("a", "b")


def grid(*shape, order=range(8)):
    devices = np.array(jax.devices())[list(order)].reshape(shape)
    return Mesh(devices, BOTH[: len(shape)], axis_types=(AxisType.Auto,) * len(shape))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def error(actual, expected):
    actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def on_devices(body, mesh=None):
    """`body` gets one row of each argument, and gives one row of each result."""
    mesh = mesh or grid(8)

    def local(*rows):
        return jax.tree.map(lambda x: x[None], body(*jax.tree.map(lambda x: x[0], rows)))

    rows = P(mesh.axis_names)
    return jax.shard_map(local, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)


class Run:
    def __init__(self, fun, *args, policy=None, **options):
        self.step, self.args = precision_lower(fun, policy, **options), args
        self.compiled = self.step.lower(*args).compile(FAST)
        self.result = self.compiled(*args)
        self.hlo = self.compiled.as_text()
        self.sent = wire_bytes(self.hlo)

    @property
    def decisions(self):
        return [d for d in self.step.report(*self.args).decisions if d.stage == "bf16-collectives"]


def plain(fun, *args):
    return jax.jit(fun).lower(*args).compile(FAST)(*args)


def test_psum_halves_the_bytes_and_gives_every_device_the_same_bits():
    x = normal(8, 3, N)
    run = Run(on_devices(lambda x: lax.psum(x, "a")), x)
    result = np.asarray(run.result)
    assert 1e-4 < error(result[0], x.sum(0, np.float64)) < 3e-3
    assert (result == result[0]).all()
    (decision,) = run.decisions
    assert run.sent == {"u16": decision.bytes_after}
    assert decision.bytes_before == 2 * decision.bytes_after == 2 * 7 * x[0].nbytes // 8
    assert decision.source.file == __file__


def test_a_sum_is_rounded_only_on_the_way_out_and_on_the_way_back():
    x = np.random.default_rng(0).uniform(1, 2, (8, 2**17)).astype(np.float32)
    expected = x.astype(jnp.bfloat16).astype(np.float64).sum(0).astype(jnp.bfloat16)
    result = Run(on_devices(lambda x: lax.psum(x, "a")), x).result
    np.testing.assert_array_equal(result[0], expected.astype(np.float32))


def every_kind(axes):
    def body(x):
        y = x @ jnp.eye(x.shape[1])
        pairs = [(i, (i + 1) % lax.axis_size(axes)) for i in range(lax.axis_size(axes))]
        return (
            lax.pmean(x[:, :-1].ravel()[:-3], axes),  # No group divides its size.
            lax.psum_scatter(x, axes, scatter_dimension=0, tiled=True),
            lax.psum_scatter(x, axes, scatter_dimension=1, tiled=True),
            lax.all_gather(y, axes, axis=1),
            lax.all_to_all(y, axes, 0, 1, tiled=True),
            lax.ppermute(y, tuple(sorted(axes)), pairs),
        )

    return body


@pytest.mark.parametrize("axes", ["a", "b", ("b", "a")])
def test_each_kind_of_collective_over_some_axes_of_a_shuffled_mesh(axes):
    fun = on_devices(every_kind(axes), grid(4, 2, order=[3, 1, 4, 0, 5, 7, 2, 6]))
    x = normal(8, 512, 40)
    run = Run(fun, x)
    for actual, expected in zip(run.result, plain(fun, x), strict=True):
        assert 1e-4 < error(actual, expected) < 3e-3
    assert run.sent == {"u16": sum(decision.bytes_after for decision in run.decisions)}


def test_groups_given_by_index():
    groups = [[0, 5, 2, 7], [1, 3, 4, 6]]
    x = normal(8, N)
    run = Run(on_devices(lambda x: lax.psum(x, "a", axis_index_groups=groups)), x)
    for group in groups:
        assert all(error(run.result[i], x[group].sum(0)) < 3e-3 for i in group)
    assert set(run.sent) == {"u16"}


def test_a_tpus_exchange_of_floats_adds_as_one_of_integers_does():
    x, add = normal(8, 8, N), on_devices(lambda x: lax.psum(x, "a"))
    floats, integers = (Run(add, x, target=target) for target in ("tpu", "cpu"))
    assert "u16" not in floats.sent
    assert 0 < error(floats.result[5], x.sum(0)) < 3e-3
    np.testing.assert_array_equal(floats.result, integers.result)


@pytest.mark.parametrize(("target", "limit", "ratio"), [("gpu", 2, 0.68), ("tpu", 4, 0.76)])
def test_a_large_group_joins_runs_of_neighbours_by_an_f32_ring(monkeypatch, target, limit, ratio):
    # The CPU that stands in would send floats as f32.
    smaller = {"node_size": limit, "largest_native_sum": 0, "copies_in_bitcast": False}
    monkeypatch.setitem(HARDWARE, target, replace(HARDWARE[target], **smaller))
    x = normal(8, 8, N)
    run = Run(on_devices(lambda x: lax.psum(x, "a")), x, target=target)
    assert error(run.result[5], x.sum(0)) < 3e-3
    assert 0.5 < run.sent.total() / (1.75 * x[0].nbytes) < ratio
    assert run.sent.total() == run.decisions[0].bytes_after
    scattered = Run(on_devices(lambda x: lax.psum_scatter(x, "a")), x, target=target)
    assert error(scattered.result, x.sum(0)) < 3e-3
    assert scattered.decisions[0].action == ("kept" if target == "tpu" else "compressed")


@pytest.mark.parametrize("axes", ["a", ("b", "a")])
def test_a_few_gpus_use_their_own_bf16_sums(axes):
    fun = on_devices(every_kind(axes), grid(4, 2, order=[3, 1, 4, 0, 5, 7, 2, 6]))
    x = normal(8, 512, 512)
    run = Run(fun, x, policy=Policy(matmul="off"), target="gpu")
    for actual, expected in zip(run.result, plain(fun, x), strict=True):
        assert 1e-4 < error(actual, expected) < 5e-3
    text = run.step.lower(x).as_text()
    assert [text.count(op) for op in ("all_reduce", "reduce_scatter", "all_to_all")] == [1, 2, 1]
    assert all(each.bytes_after == each.bytes_before // 2 for each in run.decisions)


def test_the_reported_bound_holds_for_a_ring_that_rounds_at_each_hop():
    x = np.random.default_rng(0).uniform(1, 2, (8, 2**17)).astype(np.float32)
    run = Run(on_devices(lambda x: lax.psum(x, "a")), x, target="gpu")
    bound = float(re.search(r"at most ([\d.]+)%", run.decisions[0].reason)[1]) / 100
    ring = functools.reduce(np.add, x.astype(jnp.bfloat16))  # A CPU's own would add in f32.
    for total in (ring, run.result[0]):
        assert 1e-3 < np.abs(np.asarray(total, np.float64) / x.sum(0) - 1).max() < bound


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_16_bit_sum_is_added_in_f32(dtype):
    x = (normal(8, 2 * N) + 3).astype(dtype)
    run = Run(on_devices(lambda x: lax.psum(x, "a")), x)
    np.testing.assert_array_equal(run.result[0], x.astype(np.float64).sum(0).astype(dtype))
    assert set(run.sent) == {"u16"}


def test_nan_and_infinity_on_one_device_reach_every_device():
    x = normal(8, N)
    x[3, 0], x[7, 1], x[0, N - 1], x[1, 5], x[2, 5] = np.nan, np.inf, -np.inf, np.inf, -np.inf
    x.view(np.uint32)[4, 2] = 0x7F800001  # A NaN whose payload bf16 has no room for.
    run = Run(on_devices(lambda x: lax.psum(x, "a")), x)
    expected = [[np.nan, np.inf, np.nan, np.nan, -np.inf]] * 8
    np.testing.assert_array_equal(np.asarray(run.result)[:, [0, 1, 2, 5, N - 1]], expected)
    assert np.isfinite(run.result).sum() == 8 * (N - 5) and set(run.sent) == {"u16"}


def test_what_must_stay_exact_does():
    def body(x, ids):
        square = x.reshape(128, 128)
        with keep_f32():
            kept = lax.psum(x * 3, "a")
        return {
            "smaller": lax.psum(x.sum(), "a"),
            "i32": lax.psum(ids, "a"),
            "not a sum": (lax.pmax(x, "a"), lax.pmin(x, "a")),
            "i1": lax.all_gather(x > 0, "a"),
            "counts": (
                lax.psum(jnp.zeros(N).at[ids % 3].add(1.0), "a"),
                lax.psum(jnp.where(x > 0, 301.0, 0.0), "a"),
                lax.fori_loop(0, 3, lambda _, n: lax.psum(n + (x > 0), "a"), jnp.zeros(N)),
            ),
            "only moved": lax.all_gather(x * 2, "a"),
            "keep_f32": kept,
            "angle": jnp.cos(lax.psum(x * 5, "a")),
            "every bit": jnp.matmul(square, lax.all_gather(square, "a"), precision="highest"),
            "too large": lax.psum(jnp.where(ids == 7, jnp.finfo("float32").min, x), "a"),
        }

    args = normal(8, N), np.arange(8 * N, dtype=np.int32).reshape(8, N)
    run = Run(on_devices(body), *args)
    jax.tree.map(np.testing.assert_array_equal, run.result, plain(on_devices(body), *args))
    assert {decision.action for decision in run.decisions} == {"kept"}
    assert {why for why in run.result for d in run.decisions if why in d.reason} == set(run.result)


def test_master_weights_are_gathered_exactly():
    def update(w, x):
        shard = lax.dynamic_slice_in_dim(w, lax.axis_index("a") * 32, 32)
        w = lax.all_gather(shard + 1e-4, "a", tiled=True)
        return w, x @ w

    step = precision_lower(
        jax.shard_map(update, mesh=grid(8), in_specs=P(), out_specs=P(), check_vma=False)
    )
    w, x = np.ones((256, 128), np.float32), normal(1, 256)
    for _ in range(1000):
        w, _ = jax.block_until_ready(step(w, x))
    np.testing.assert_allclose(w, 1.1, atol=1e-4)


def test_weights_are_averaged_exactly_but_a_gradient_with_a_penalty_is_compressed():
    def averaged(w, g):
        return lax.psum((w - 0.01 * g) * 1e-3, "a") * 125

    def penalized(w, g):
        return w - 0.01 * lax.pmean(g + 1e-4 * w, "a")

    w, g = normal(8, N), normal(8, N, seed=1)
    assert set(Run(on_devices(averaged), w, g).sent) == {"f32"}
    assert set(Run(on_devices(penalized), w, g).sent) == {"u16"}


@pytest.mark.parametrize("rounding", ["auto", "stochastic"])
@pytest.mark.slow
def test_replicas_of_bf16_weights_stay_equal(rounding):
    """One gradient differs along "b" and one does not; both are summed along "a"."""

    def update(shared, split, g, h):
        return tuple(
            (w - 1e-3 * lax.pmean(gradient[0], "a")).astype(w.dtype)
            for w, gradient in ((shared, g), (split, h))
        )

    specs = (P(), P("b"), P("a"), P("a", "b"))
    step = precision_lower(
        jax.shard_map(update, mesh=grid(4, 2), in_specs=specs, out_specs=specs[:2]),
        Policy(rounding=rounding, min_collective_bytes=1024),
    )
    weights = jnp.ones(2048, jnp.bfloat16), jnp.ones(2048, jnp.bfloat16)
    g = 0.1 + 0.01 * normal(4, 2048)
    for _ in range(1000):
        weights = jax.block_until_ready(step(*weights, g, g))
    replicas = [np.asarray(shard.data).tobytes() for shard in weights[0].addressable_shards]
    assert len(replicas) == 8 and len(set(replicas)) == 1
    assert np.asarray(weights[0], np.float32).mean() == pytest.approx(0.9, abs=5e-3)
    assert set(wire_bytes(step.lower(*weights, g, g).compile().as_text())) == {"u16"}


def test_in_a_loop_and_in_the_backward_pass():
    def loss(weights, x):
        def layer(h, shard):
            return jnp.tanh(h @ lax.all_gather(shard, "a", tiled=True)), None

        return lax.scan(layer, x, weights)[0].sum()

    fun, args = on_devices(jax.grad(loss)), (normal(8, 3, 16, 128) / 12, normal(8, 4, 128))
    run = Run(fun, *args)
    assert error(run.result, plain(fun, *args)) < 1e-2
    assert {decision.op for decision in run.decisions} == {"all_gather", "reduce_scatter"}
    assert run.sent == {"u16": sum(decision.bytes_after for decision in run.decisions) // 3}


def test_gradients_share_buckets_of_bounded_size(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 10 * N)
    arrays = [normal(8, N + i, seed=i) for i in range(12)]
    run = Run(on_devices(lambda xs: [jnp.tanh(lax.psum(x, "a") / 8) for x in xs]), arrays)
    for actual, x in zip(run.result, arrays, strict=True):
        assert error(actual[2], np.tanh(x.mean(0))) < 3e-3
    assert run.hlo.count(" all-to-all(") == 3


def test_sums_that_feed_each_other_keep_their_order():
    def body(x, y):
        sides = []
        for _ in range(3):
            x = lax.psum(lax.psum(x, "b"), "b") / 4 + y
            sides.append(lax.cond(y[0] > 0, jnp.abs, jnp.negative, lax.psum(x, "a")))
        return x, sides

    fun, args = on_devices(body, grid(4, 2)), (normal(8, N), normal(8, N, seed=1))
    run = Run(fun, *args, state=())
    assert max(jax.tree.leaves(jax.tree.map(error, run.result, plain(fun, *args)))) < 5e-3
    assert run.hlo.count(" all-to-all(") == 6 + 1


def test_sums_that_are_only_added_travel_once():
    x, y = normal(8, 256, 128), normal(8, 128, 256, seed=1)
    run = Run(on_devices(lambda x, y: lax.psum(x, "a") + lax.psum(y, "a").T), x, y)
    assert error(run.result[0], x.sum(0) + y.sum(0).T) < 3e-3
    assert run.sent == {"u16": 0.875 * x[0].nbytes}


def test_a_shard_map_over_some_axes_leaves_the_others_sharded():
    mesh = grid(4, 2)
    x = jax.device_put(normal(4, 128, 512), NamedSharding(mesh, P("a", None, "b")))
    options = {"mesh": mesh, "in_specs": P("a"), "out_specs": P(), "axis_names": {"a"}}
    run = Run(jax.shard_map(lambda x: lax.psum(x, "a"), **options), x)
    assert error(run.result[0], np.asarray(x).sum(0)) < 3e-3
    assert run.sent == {"u16": 1.5 * 128 * 256 * 2}
    assert run.result.sharding.is_equivalent_to(NamedSharding(mesh, P(None, None, "b")), 3)


def test_the_decorator_inside_a_shard_map():
    x = normal(8, N)
    fun = on_devices(precision_lower(lambda x: lax.psum(x, "a")))
    compiled = jax.jit(fun).lower(x).compile(FAST)
    assert error(compiled(x)[0], x.sum(0)) < 3e-3
    assert set(wire_bytes(compiled.as_text())) == {"u16"}


def test_the_decorator_inside_a_shard_map_over_some_axes_gathers_nothing_along_the_others():
    mesh = grid(4, 2)
    x = jax.device_put(normal(4, 128, 512), NamedSharding(mesh, P("a", "b")))
    options = {"mesh": mesh, "in_specs": P("a"), "out_specs": P(), "axis_names": {"a"}}
    fun = jax.shard_map(precision_lower(lambda x: lax.psum(x, "a")), **options)
    assert wire_bytes(jax.jit(fun).lower(x).compile(FAST).as_text()) == {"f32": 1.5 * x.nbytes / 8}


def test_an_axis_of_size_one_changes_nothing():
    fun, x = on_devices(every_kind("b"), grid(8, 1)), normal(8, 512, 40)
    run = Run(fun, x)
    jax.tree.map(np.testing.assert_array_equal, run.result, plain(fun, x))
    assert not run.decisions


def test_the_error_does_not_grow_with_the_number_of_devices():
    script = """
        import jax, numpy as np
        from test_collectives import N, Mesh, Run, error, lax, normal, on_devices
        for count in (96, 256):
            x = normal(count, 2 * N)
            mesh = Mesh(jax.devices()[:count], ("a",))
            both = lambda x: (lax.psum(x, "a"), lax.psum(x.astype("bfloat16"), "a"))
            run = Run(on_devices(both, mesh), x)
            for result in map(np.asarray, run.result):
                assert error(result[0], x.sum(0)) < 5e-3 and (result == result[0]).all()
            assert run.sent.total() < 0.55 * 2 * 2 * x[0].nbytes
    """
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": "256",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], env=environment, check=True)
