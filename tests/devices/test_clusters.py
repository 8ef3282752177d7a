"""What the wire does on meshes larger than one node, lowered for abstract devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.lax import parallel
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from bf16lower import Policy, precision_lower
from bf16lower._lowering import target
from bf16lower._lowering.outermost import record_of
from bf16lower_passes import targets
from support import error, normal

ALL = Policy(matmul="all")
ROWS = ("data", "fsdp")


def mesh_of(**sizes):
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def split(mesh, shape, *axes, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*axes)))


def lowered_for(platform, fun, *args):
    """The IR, and the decisions about collectives."""
    lowered = precision_lower(fun).trace(*args).lower(lowering_platforms=(platform,))
    decisions = record_of(lowered, None).report.decisions
    return lowered.as_text(), [each for each in decisions if each.bytes_before]


def gradient(w, x):
    return jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("devices", [8, 16, 64])
@pytest.mark.parametrize("add", [lambda x, axis: lax.psum_scatter(x, axis, tiled=True), lax.psum])
def test_a_bf16_sum_never_sends_more_than_as_written(add, devices, platform):
    mesh = mesh_of(x=devices)
    fun = jax.shard_map(lambda x: add(x, "x"), mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    _, (sent,) = lowered_for(
        platform, fun, split(mesh, (devices * 1024, 512), "x", dtype="bfloat16")
    )
    assert sent.bytes_after <= sent.bytes_before
    assert (sent.code == "summed-in-f32") == (devices == 8 and platform == "tpu")


@pytest.mark.parametrize(
    ("sizes", "run"),
    [({"data": 16, "model": 8}, 0), ({"model": 8, "data": 16}, 8), ({"data": 16, "model": 4}, 2)],
)
def test_an_all_to_all_stays_inside_a_node(sizes, run):
    mesh = mesh_of(**sizes)
    args = split(mesh, (1024, 4096), None, "model"), split(mesh, (4096, 1024), "data")
    text, sent = lowered_for("cuda", gradient, *args)
    counts = re.findall(r"all_to_all.*replica_groups = dense<.*?> : tensor<\d+x(\d+)xi64>", text)
    assert counts == ([str(run)] if run else []) and sum(each.bytes_after for each in sent)


@pytest.mark.parametrize(("axes", "code"), [(("x",), "sent-narrow"), ((), "accumulated")])
def test_only_an_all_reduce_leaves_the_loop_that_accumulates_it(axes, code):
    mesh = mesh_of(x=8)

    def accumulate(w, batches):
        def add(total, x):
            return lax.with_sharding_constraint(total + gradient(w, x), placed.sharding), None

        return lax.scan(add, jnp.zeros_like(w), batches)[0]

    placed = split(mesh, (512, 512), *axes)
    _, sent = lowered_for("cuda", accumulate, placed, split(mesh, (4, 8192, 512), None, "x"))
    assert [each.code for each in sent if "reduce" in each.op] == [code]


def test_no_barrier_keeps_a_layers_sum_from_being_pipelined():
    mesh = mesh_of(x=8)

    def step(weights, x):
        def layer(x, w):
            return functools.reduce(lambda x, w: jnp.tanh(x @ w), w, x), None

        gradients = jax.grad(lambda weights: lax.scan(layer, x, weights)[0].sum())(weights)
        return [w - 1e-3 * g for w, g in zip(weights, gradients, strict=True)]

    weights = [split(mesh, (4, 512, 512))] * 3
    text, sent = lowered_for("cuda", step, weights, split(mesh, (8192, 512), "x"))
    assert [each.code for each in sent] == ["sent-narrow"] * 3
    assert not re.search(r"optimization_barrier.*tensor<512x512xbf16>", text)


@pytest.mark.parametrize(
    ("activation", "unroll", "up", "down", "x", "policy"),
    [
        (jax.nn.gelu, 1, ("fsdp", "model"), ("model", "fsdp"), (ROWS, None, "model"), Policy()),
        (jnp.tanh, 2, ("model", "fsdp"), ("fsdp", "model"), ("data", "model", "fsdp"), ALL),
        (jnp.tanh, 1, (ROWS, "model"), ("model",), ("data", "fsdp", "model"), ALL),
    ],
)
def test_a_scans_gradient_is_sharded_as_under_jit(activation, unroll, up, down, x, policy):
    mesh = jax.make_mesh((2, 2, 2), (*ROWS, "model"), (AxisType.Auto,) * 3)

    def loss(weights, x):
        def layer(x, w):
            return x + activation(x @ w[0]) @ w[1], None

        return jnp.square(lax.scan(layer, x, weights, unroll=unroll)[0]).mean()

    weights = split(mesh, (4, 256, 1024), None, *up), split(mesh, (4, 1024, 256), None, *down)
    ours, theirs = (
        step.lower(weights, split(mesh, (16, 64, 256), *x)).compile()
        for step in (precision_lower(jax.grad(loss), policy), jax.jit(jax.grad(loss)))
    )
    assert ours.output_shardings == theirs.output_shardings and "u16" in ours.as_text()


def test_gspmd_shardings_get_an_f32_sum_and_a_line_in_the_report():
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Auto,))
    w, x = normal(256, 256) / 16, jax.device_put(normal(512, 256), NamedSharding(mesh, P("x")))
    step = precision_lower(gradient, ALL)
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        text, report, result = step.lower(w, x).as_text(), step.report(w, x), step(w, x)
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    if "sdy.sharding" in text:
        pytest.skip("this JAX always uses Shardy")
    assert not re.search(r"dot_general.*-> tensor<\S*bf16>", text)
    assert "gspmd-sharding" in [each.code for each in report.decisions]
    assert error(result, gradient(w, x)) < 0.01


@pytest.mark.parametrize("start", [parallel.psum_start, parallel.all_gather_start])
def test_an_asynchronous_collective_is_left_alone(start):
    mesh = mesh_of(x=8)
    fun = jax.shard_map(
        lambda x: start(x @ x.T, "x").done(), mesh=mesh, in_specs=P("x"), out_specs=P("x")
    )
    text, sent = lowered_for("tpu", fun, split(mesh, (8192, 64), "x"))
    assert "start" in text and "bf16" in text and "ui16" not in text and not sent


def test_processes_on_different_cpus_compile_one_program(monkeypatch):
    monkeypatch.setattr(targets, "_host_has_bf16_dots", lambda: True)
    monkeypatch.setattr(target, "jax", type("Job", (), {"process_count": lambda: 2}))
    shared = split(jax.make_mesh((8,), ("x",), (AxisType.Auto,)), (64, 64), "x")
    step = precision_lower(lambda x: x @ x)
    assert step.report(shared).target == "cpu"
    assert step.report(np.ones((8, 8), np.float32)).target == "cpu-bf16"
