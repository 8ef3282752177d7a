import json
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from bf16lower import DynamicLossScale, Policy, PrecisionWarning, all_finite, precision_lower


def finite_then_nan_step():
    """Each device's variable and scale after a finite step, then after one with a NaN on one."""
    mesh = jax.make_mesh((jax.device_count(),), ("workers",))

    @precision_lower("mixed_float16")
    @jax.shard_map(mesh=mesh, in_specs=(P(), P(), P("workers")), out_specs=P())
    def step(w, scale, x):
        own = jax.lax.pcast(w, "workers", to="varying")
        gradient = scale.unscale(jax.grad(lambda w: scale.scale((w * x).sum()))(own))
        finite = all_finite(gradient, "workers")
        updated = w - 2.0**-14 * jax.lax.psum(gradient, "workers")
        return jnp.where(finite, updated, w), scale.adjust(finite)

    def place(array, spec):
        array = np.asarray(array)
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, spec), array.__getitem__
        )

    state = np.float32(1), DynamicLossScale(2.0**10, period=1)
    state = jax.tree.map(lambda leaf: place(leaf, P()), state)
    history = []
    for last in (1, np.nan):
        x = np.array([*[1] * (mesh.size - 1), last], np.float32)
        w, scale = state = step(*state, place(x, P("workers")))
        pairs = zip(w.addressable_shards, scale.value.addressable_shards, strict=True)
        history.append([[float(shard.data) for shard in pair] for pair in pairs])
    return history


def expected_history(workers, local):
    w = 1 - workers * 2.0**-14
    return [[[w, 2.0**11]] * local, [[w, 2.0**10]] * local]


def test_eight_devices_skip_together():
    assert finite_then_nan_step() == expected_history(8, local=8)


def test_two_processes_skip_together():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"}
    workers = [
        subprocess.Popen(
            [sys.executable, __file__, address, str(rank)], env=environment, stdout=subprocess.PIPE
        )
        for rank in range(2)
    ]
    try:
        outputs = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    for output in outputs:
        assert json.loads(output.splitlines()[-1]) == expected_history(2, local=1)


@pytest.mark.checked
def test_scaling_rescues_a_gradient_that_float16_would_flush():
    x, w = np.ones((64, 64), np.float32), np.ones((64, 64), np.float32)

    @precision_lower(Policy(compute="float16", matmul="all", check="warn"))
    def gradient(w, scale):
        return scale.unscale(jax.grad(lambda w: scale.scale(1e-9 * jnp.square(x @ w).mean()))(w))

    with pytest.warns(PrecisionWarning, match="points another way"):
        assert not gradient(w, DynamicLossScale(1)).any()
    np.testing.assert_allclose(gradient(w, DynamicLossScale(2.0**24)), 2e-9, rtol=2e-3)


@pytest.mark.parametrize(
    ("options", "finite", "values"),
    [
        ({"initial": 8, "period": 2}, [1, 1, 1, 0, 1, 1], [8, 16, 16, 8, 8, 16]),
        ({"initial": 9, "period": 1, "factor": 3}, [1, 0, 0], [27, 9, 3]),
        ({"initial": 2.0**23, "period": 1}, [1, 1], [2**24, 2**24]),
        ({"initial": 2}, [0, 0], [1, 1]),
    ],
)
def test_the_schedule_under_scan(options, finite, values):
    def step(scale, finite):
        scale = scale.adjust(finite)
        return scale, scale.value

    assert jax.lax.scan(step, DynamicLossScale(**options), np.bool_(finite))[1].tolist() == values


def test_scaling_never_overflows_a_narrow_leaf_and_skips_integers():
    tree = [np.float16(2), jnp.bfloat16(2), np.float32(2), np.int32(2)]
    scale = DynamicLossScale(2.0**20)
    scaled = scale.scale(tree)
    assert [leaf.dtype.name for leaf in scaled] == ["float32", "bfloat16", "float32", "int32"]
    assert scaled == [2**21, 2**21, 2**21, 2]
    assert scale.unscale(scaled) == tree
    assert scale.unscale(np.float16(2**-14)) == 2**-34


@pytest.mark.parametrize(
    ("tree", "finite"),
    [
        ({}, True),
        ([np.arange(3), 1.0, optax.EmptyState()], True),
        ({"a": np.ones(2), "b": np.float16([0, np.inf])}, False),
        ([np.ones(2), float("nan")], False),
    ],
)
def test_all_finite(tree, finite):
    assert all_finite(tree).item() is finite


@pytest.mark.parametrize(
    "options",
    [{"initial": 0.5}, {"initial": "1"}, {"period": 0}, {"period": 1.5}, {"factor": 1}],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} cannot be .*; pass "):
        DynamicLossScale(**options)


@pytest.mark.parametrize("finite", [{"w": np.ones(2)}, np.ones(2, bool), 1.0])
def test_adjust_takes_one_boolean(finite):
    with pytest.raises(TypeError, match=r"pass all_finite\(gradients\)"):
        DynamicLossScale().adjust(finite)


if __name__ == "__main__":
    jax.distributed.initialize(
        sys.argv[1],
        num_processes=2,
        process_id=int(sys.argv[2]),
        coordinator_bind_address=sys.argv[1],
        cluster_detection_method="deactivate",
    )
    print(json.dumps(finite_then_nan_step()))
