"""Whole networks through oneDNN: in either layout, under JAX's transforms, and sharded."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.models import convnets
from bf16lower import Policy, keep_f32, precision_lower
from support import ALL, BF16, decisions, error, normal, on_x86

pytestmark = [
    on_x86,
    pytest.mark.onednn,
]
EXACT = Policy(matmul="off", convolution="onednn", check="off")
CALL = "@__onednn$convolution"


def conv(x, w, layout="NHWC", **options):
    numbers = layout, "HWIO", layout
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=numbers, **options)


def first(x, w):
    return conv(x, w, "NCHW")


def gradients(network):
    return jax.value_and_grad(lambda w, x: jnp.square(network(w, x)).mean())


def lowered_exactly(fun, *args):
    """The module's text, once its result has been compared with jax.jit's."""
    lowered = precision_lower(fun, EXACT).lower(*args)
    assert CALL in lowered.as_text() and "stablehlo.convolution" not in lowered.as_text()
    # On one device: jax 0.10.2 gets a depthwise gradient wrong if only some devices share a batch.
    assert error(lowered.compile()(*args), jax.jit(fun)(*jax.device_get(args))) < 1e-5
    return lowered


def layers(w, x):
    return conv(jnp.tanh(conv(x, w)), w)


def scanned(w, x):
    return lax.scan(lambda x, w: (jnp.tanh(conv(x, w)), None), x, jnp.stack([w, -w]))[0]


@pytest.mark.parametrize(
    "network",
    [
        lambda w, x: jax.vmap(lambda image: layers(w, image[None]))(x),
        lambda w, x: jax.vmap(layers, (0, None))(jnp.stack([w, -2 * w]), x),
        lambda w, x: jax.vmap(layers)(jnp.stack([w, -2 * w]), jnp.stack([x, x + 1])),
        scanned,
        jax.checkpoint(layers),
        lambda w, x: lax.cond(x.sum() > 0, layers, scanned, w, x),
        lambda w, x: jax.vmap(jax.grad(lambda w, x: layers(w, x[None]).sum()), (None, 0))(w, x),
    ],
    ids=["vmap-images", "vmap-weights", "vmap-both", "scan", "remat", "cond", "per-example"],
)
def test_under_a_transform(network):
    lowered_exactly(gradients(network), normal(3, 3, 16, 16) / 12, normal(4, 10, 10, 16))


def group_norm(x):
    groups = x.reshape(len(x), 4, -1, *x.shape[2:])
    return jax.nn.standardize(groups, (2, 3, 4)).reshape(x.shape)


def pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")


BETWEEN = {
    "batch norm": lambda w, x: jax.nn.relu(jax.nn.standardize(x, (0, 2, 3))),
    "group norm": lambda w, x: group_norm(x),
    "pooling": lambda w, x: pool(x),
    "skip": lambda w, x: jnp.concatenate([x[:, :6], jnp.tanh(x)[:, 6:]], 1),
    "upsampling": lambda w, x: x.repeat(2, 2).repeat(2, 3),
    "padding": lambda w, x: jnp.pad(x[..., ::-1], [(0, 0), (0, 0), (1, 2), (0, 3)]),
    "gate": lambda w, x: x * jax.nn.sigmoid(x.mean((2, 3), keepdims=True)),
    "scan": lambda w, x: lax.scan(lambda x, _: (jnp.tanh(first(x, w)), None), x, length=2)[0],
}


def turns_of_activations(lowered):
    """The transposing copies that XLA makes, of arrays with the batch of 3 and a whole image."""
    shapes = re.findall(r"= f32\[([\d,]+)\]\S* copy\(", lowered.compile().as_text())
    sizes = [np.array(shape.split(","), int) for shape in shapes]
    return sum(size[0] == 3 and size.prod() >= 3 * 16 * 25 for size in sizes)


@pytest.mark.parametrize("name", BETWEEN)
@pytest.mark.slow
def test_channels_first_is_not_transposed_between_layers(name):
    def network(w, x):
        return first(BETWEEN[name](w, first(x, w)), w).mean((2, 3))

    args = normal(3, 3, 16, 16) / 12, normal(3, 16, 10, 14)
    assert turns_of_activations(lowered_exactly(network, *args)) == 1
    lowered_exactly(gradients(network), *args)


def test_channels_first_comes_back_in_its_order():
    def network(w, x):
        hidden = jnp.tanh(first(x, w))
        flat = hidden.reshape(len(x), -1)
        return first(hidden, w), hidden.max(0), flat.cumsum(1), hidden.argmax(1), hidden[:, 3]

    lowered_exactly(network, normal(3, 3, 16, 16) / 12, normal(3, 16, 10, 14))


def sharded(array, *spec):
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model"))
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


@pytest.mark.parametrize("axes", ["data", ("data", "model")])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("groups", [1, 16])
def test_a_batch_stays_sharded(axes, layout, groups):
    def network(w, x):
        x = jnp.tanh(conv(x, w, layout, feature_group_count=groups))
        return conv(x, w, layout, feature_group_count=groups)

    args = sharded(normal(3, 3, 16 // groups, 16) / 12), sharded(normal(8, 16, 16, 16), axes)
    assert "all-gather" not in lowered_exactly(gradients(network), *args).compile().as_text()


def test_inside_shard_map():
    args = sharded(normal(3, 3, 16, 16) / 12), sharded(normal(8, 10, 10, 16), "data")
    specs = {"in_specs": (P(), P("data")), "out_specs": P("data")}
    lowered_exactly(gradients(jax.shard_map(layers, mesh=args[0].sharding.mesh, **specs)), *args)


@pytest.mark.parametrize("spec", [(None, "data"), ("data", None, None, "model")])
def test_any_other_sharding_is_left_to_xla(spec):
    args = sharded(normal(8, 10, 10, 16), *spec), sharded(normal(3, 3, 16, 16))
    lowered = precision_lower(conv, EXACT)
    assert "convolution-sharded" in {each.code for each in lowered.report(*args).decisions}
    assert error(lowered(*args), jax.jit(conv)(*args)) < 1e-5


def test_pooling_keeps_a_batch_sharded():
    def network(w, x):
        return pool(first(x, w))

    args = sharded(normal(3, 3, 16, 16) / 12), sharded(normal(8, 16, 32, 32), "data")
    assert "all-gather" not in lowered_exactly(gradients(network), *args).compile().as_text()


@pytest.mark.parametrize(
    ("layer", "keep"),
    [
        (lambda x, w: conv(x, w, precision="highest"), ()),
        (keep_f32(conv), ()),
        (jax.named_scope("stem")(conv), ("stem",)),
    ],
)
def test_what_must_stay_f32_is_not_rounded(layer, keep):
    args, policy = (normal(4, 12, 12, 32), normal(3, 3, 32, 32)), Policy(matmul="all", keep=keep)
    want = jax.jit(conv)(*args)
    assert error(precision_lower(conv, ALL, target="cpu-bf16")(*args), want) > 1e-3
    assert error(precision_lower(layer, policy, target="cpu-bf16")(*args), want) < 1e-5


def test_a_program_that_is_already_bf16_sums_in_f32():
    args = normal(4, 12, 12, 64, dtype=BF16), normal(3, 3, 64, 32, dtype=BF16)
    lowered = precision_lower(conv, Policy(convolution="onednn"), state=())
    assert CALL in lowered.lower(*args).as_text() and lowered(*args).dtype == BF16
    assert error(lowered(*args), conv(*(each.astype(jnp.float32) for each in args))) < 2**-8


def test_the_default_policy_calls_onednn_where_it_gains():
    params = convnets.init_resnet_3d(16, 1, classes=2)
    args = params, normal(2, 12, 12, 12, 1), jnp.zeros((2, 12, 12, 12), int)
    step = precision_lower(jax.grad(convnets.resnet_3d_loss))
    assert "in place of XLA's convolution" in str(step.report(*args))
    assert error(step(*args), jax.jit(jax.grad(convnets.resnet_3d_loss))(*args)) < 0.1

    report = precision_lower(conv).report(normal(1, 8, 8, 4), normal(3, 3, 4, 4))
    assert "no-gain" in {each.code for each in decisions(report, "kept")}


def test_batch_norm_stores_no_intermediate_values():
    params = convnets.init_resnet((32,), classes=10)
    args, fun = (params, normal(8, 24, 24, 3) + 3, jnp.arange(8)), jax.grad(convnets.resnet_loss)
    lowered, plain = precision_lower(fun, EXACT).lower(*args), jax.jit(fun).lower(*args)
    ours, theirs = (each.compile() for each in (lowered, plain))
    assert error(ours(*args), theirs(*args)) < 1e-3  # A ReLU's kink can go either way.
    memory = [each.memory_analysis().temp_size_in_bytes for each in (ours, theirs)]
    assert memory[0] < 0.8 * memory[1]
