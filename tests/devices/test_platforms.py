"""What the passes decide for devices that are not here, read from the IR lowered for them."""

import contextlib
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import pytest
from jax import lax
from jax.experimental import compute_on
from jax.experimental.scheduling_groups import scheduling_group
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding, PartitionSpec

from bf16lower import Policy, precision_lower
from bf16lower_passes.targets import detect_target
from support import error, normal

ALL = Policy(matmul="all")


def spec(*shape, dtype="float32", **rest):
    return jax.ShapeDtypeStruct(shape, dtype, **rest)


def text_for(platform, step, *args):
    return step.trace(*args).lower(lowering_platforms=(platform,)).as_text()


def lines(text, pattern):
    return [line for line in text.splitlines() if re.search(pattern, line)]


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("kind", "gains"),
    [
        ("Tesla T4", False),
        ("Tesla V100-SXM2-16GB", False),
        ("NVIDIA GeForce RTX 2080 Ti", False),
        ("NVIDIA RTX 2000 Ada Generation", True),
        ("NVIDIA L4", True),
        ("NVIDIA H100 80GB HBM3", True),
    ],
)
@pytest.mark.parametrize("is_in_force", [False, True])
def test_a_gpu_is_narrowed_for_only_if_it_gains(kind, gains, is_nested, is_in_force):
    step = precision_lower(lambda x: x @ x)
    device = AbstractDevice(kind, None, *["cuda"] * ("platform" in AbstractDevice.__annotations__))
    mesh = AbstractMesh((1,), ("x",), abstract_device=device)
    x = spec(256, 256).update(sharding=None if is_in_force else jax.NamedSharding(mesh, jax.P()))
    with jax.sharding.use_abstract_mesh(mesh) if is_in_force else contextlib.nullcontext():
        text = text_for("cuda", jax.jit(lambda x: step(x) + 1) if is_nested else step, x)
    assert ("bf16" in text) == gains


@pytest.mark.parametrize(
    ("capability", "target"),
    [
        ("7.5", "gpu-old"),
        ("8.0", "gpu"),
        ("12.0", "gpu"),
        ("gfx906", "gpu-old"),
        ("gfx90a", "gpu"),
        ("gfx1030", "gpu-old"),
        ("gfx1100", "gpu"),
    ],
)
def test_a_real_gpu_is_known_by_its_capability(capability, target):
    assert detect_target("gpu", SimpleNamespace(compute_capability=capability)) == target


@pytest.mark.parametrize(
    ("target", "why"), [("gpu-old", "too old"), (detect_target("METAL"), "not known to gain")]
)
def test_the_report_says_why_a_device_is_not_narrowed_for(target, why):
    def report(policy):
        return precision_lower(lambda x: x @ x, policy, target=target).report(spec(256, 256))

    assert report(Policy()).narrowed_share == 0 and why in str(report(Policy()))
    assert report(ALL).narrowed_share == 1


def converts_on_the_host(text):
    """Casts of what is in host memory, be it an argument or a placement's result."""
    held = re.findall(r'(%arg\d+): [^%]*memory_kind = "pinned_host"', text)
    held += re.findall(r'(%\d+) = .*_xla_buffer_placement = "pinned_host"', text)
    assert held
    for result, operands in re.findall(r"(%\d+):\d+ = stablehlo.optimization_barrier (.*) :", text):
        held += [f"{result}#{n}" for n, name in enumerate(operands.split(", ")) if name in held]
    return lines(text, rf"convert ({'|'.join(held)}) ")


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("take", [lambda w: w, lambda w: w.T, lambda w: w[:, :128]])
def test_a_weight_in_host_memory_is_cast_on_the_device(platform, take):
    host = NamedSharding(jax.make_mesh((1,), ("x",)), PartitionSpec(), memory_kind="pinned_host")
    step = precision_lower(lambda x, w: x @ take(jax.device_put(w, jax.memory.Space.Device)))
    text = text_for(platform, step, spec(256, 256), spec(256, 256, sharding=host))
    assert lines(text, r"dot_general.*bf16") and not converts_on_the_host(text)


def test_an_offloaded_activation_is_cast_on_the_device():
    policy = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    layers = jax.checkpoint(lambda w, x: jnp.tanh(jnp.tanh(x @ w) @ w @ w), policy=policy)
    step = precision_lower(jax.grad(lambda w, x: layers(w, x).sum()))
    text = text_for("tpu", step, spec(256, 256), spec(256, 256))
    assert lines(text, r"pinned_host.*bf16") and not converts_on_the_host(text)


def test_what_a_scan_offloads_is_not_cast_on_its_way_into_the_stack():
    policy = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    layer = jax.checkpoint(lambda x, w: (jnp.tanh(jnp.tanh(x @ w) @ w), None), policy=policy)
    step = precision_lower(jax.grad(lambda w, x: lax.scan(layer, x, w)[0].sum()))
    text = text_for("tpu", step, spec(2, 256, 256), spec(256, 256))
    forward = text.split("stablehlo.while")[1]
    held = "|".join(re.findall(r'(%\d+) = .*_xla_buffer_placement = "pinned_host"', forward))
    rows = re.findall(rf"(%\d+) = stablehlo.broadcast_in_dim (?:{held}),", forward)
    assert len(rows) == 2 and not lines(forward, rf"convert ({held}|{'|'.join(rows)}) ")


SOLVERS = {
    "eigvals": jnp.linalg.eigvals,
    "eigh": jnp.linalg.eigh,
    "pivoted qr": lambda a: jax.scipy.linalg.qr(a, pivoting=True),
    "tridiagonal_solve": lambda a: lax.linalg.tridiagonal_solve(a[0], a[1], a[2], a),
    "cholesky_update": lambda a: lax.linalg.cholesky_update(a, a[0]),
    "cholesky": jnp.linalg.cholesky,
    "slogdet": jnp.linalg.slogdet,
    "inv": jnp.linalg.inv,
    "svd": jnp.linalg.svd,
}


@pytest.mark.parametrize("platform", ["cpu", "cuda", "rocm", "tpu"])
@pytest.mark.parametrize("name", SOLVERS)
def test_what_is_factorized_stays_f32_on_every_platform(name, platform):
    if platform == "tpu" and name in ("eigvals", "pivoted qr"):
        pytest.skip("JAX has no such kernel")
    step = precision_lower(lambda x: SOLVERS[name](x.T @ x), ALL)
    assert "xbf16" not in text_for(platform, step, spec(64, 16))


def test_a_solver_that_is_written_out_as_loops_gives_f32s_result():
    def update(x):
        return lax.linalg.cholesky_update(jnp.triu(x.T @ x), x[0])

    assert error(precision_lower(update, ALL)(normal(64, 16)), update(normal(64, 16))) < 1e-6


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_rotation_of_points_gets_every_bit(platform):
    step = precision_lower(lambda points, rotation: points @ rotation)
    assert lines(text_for(platform, step, spec(4096, 3), spec(3, 3)), "dot_general.*HIGHEST")


def test_a_short_first_layer_has_every_bit_and_still_a_bf16_activation():
    def loss(first, second, points):
        return jnp.square(jnp.tanh(points @ first) @ second).sum()

    step = precision_lower(jax.grad(loss, 1))
    text = text_for("cuda", step, spec(2, 128), spec(128, 128), spec(4096, 2))
    (product,) = lines(text, "dot_general.*HIGHEST")
    assert lines(text, rf"convert {product.split()[0]} .*bf16")


@pytest.mark.parametrize(
    ("algorithm", "is_kept"),
    [("F32_F32_F32", True), ("BF16_BF16_F32_X3", True), ("BF16_BF16_F32", False)],
)
@pytest.mark.parametrize(
    ("fun", "shapes"),
    [
        (lambda x, k: lax.conv(x, k, (1, 1), "SAME"), [(8, 16, 8, 8), (16, 16, 3, 3)]),
        (lambda x, w: lax.ragged_dot(x, w, jnp.full(4, 16)), [(64, 64), (4, 64, 64)]),
    ],
)
def test_an_algorithm_holds_for_every_kind_of_contraction(fun, shapes, algorithm, is_kept):
    with jax.default_matmul_precision(algorithm):
        text = text_for("tpu", precision_lower(fun, ALL), *(spec(*shape) for shape in shapes))
    assert ("xbf16" not in text) == is_kept


@pytest.mark.parametrize("target", ["cpu-bf16", "gpu"])
def test_metadata_is_carried_over_to_new_ops(target):
    def step(w, x):
        with set_xla_metadata(_scheduling_group_id=1):
            return w - 1e-3 * jnp.einsum("bij,bjk->bik", x * 2, x * 3).astype(w.dtype)

    args = spec(4, 64, 64, dtype="bfloat16"), spec(4, 64, 64)
    text = precision_lower(step, ALL, target=target).lower(*args).as_text()
    ops = lines(text.partition("func.func private")[0], r"dot_general|convert.*64x64|call ")
    assert len(ops) > 3 and all('_scheduling_group_id = "1"' in op for op in ops[1:])


def computed_on(place):
    decorator = getattr(compute_on, "compute_on2", compute_on.compute_on)
    return decorator(compute_type=place, out_memory_spaces=jax.memory.Space.Device)


@pytest.mark.parametrize(
    ("wrap", "attribute", "is_on_each_op"),
    [
        (computed_on("gpu_stream:1"), '_xla_stream_annotation = "1"', True),
        (computed_on("device_host"), '_xla_compute_type = "host"', True),
        (scheduling_group("first"), 'scheduling_group = "first"', False),
    ],
)
def test_a_function_keeps_its_place_and_its_group(wrap, attribute, is_on_each_op):
    step = precision_lower(lambda x: wrap(lambda x: (x * 2) @ (x * 3))(x) @ x, ALL)
    main, _, callee = text_for("cuda", step, spec(256, 256)).partition("func.func private")
    (call,), (outside,) = lines(main, " call @"), lines(main, "dot_general.*bf16")
    assert attribute in call and attribute not in outside
    inside = lines(callee, "(convert|dot_general).*bf16")
    assert [attribute in op for op in inside] == [is_on_each_op] * 3
