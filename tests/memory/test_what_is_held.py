"""How much each kind of program holds. These are compiled, and only small ones are run."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

from benchmarks.memory.budgets import flops
from benchmarks.models import convnets, deep_networks
from benchmarks.models.transformer import Config
from bf16lower import Policy, precision_lower
from bf16lower_passes.targets import has_early_cpu_backend
from support import error, normal

MIN = Policy(memory_budget="min")
SMALL = Config(layers=6, width=64, vocabulary=256, batch=8, length=128)
entropy = optax.softmax_cross_entropy_with_integer_labels


def shape(*sizes, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(sizes, dtype)


def labels(*sizes):
    return shape(*sizes, dtype=jnp.int32)


def held(step, *args):
    return step.lower(*args).compile().memory_analysis().temp_size_in_bytes


def share(fun, *args, policy=None, target="cpu-bf16"):
    return held(precision_lower(fun, policy, target=target), *args) / held(jax.jit(fun), *args)


def codes(step, *args):
    return [decision.code for decision in step.report(*args).decisions]


def residual_loss(weights, x, key=None):
    for number, (up, down) in enumerate(weights):
        hidden = jax.nn.gelu(x @ up)
        if key is not None:
            hidden *= jax.random.bernoulli(jax.random.fold_in(key, number), 0.9, hidden.shape)
        x = x + hidden @ down
    return jnp.square(x).mean()


def residual(layers=8, rows=2048):
    weights = [(normal(32, 48, seed=n) / 6, normal(48, 32, seed=99 + n) / 9) for n in range(layers)]
    return weights, normal(rows, 32)


@pytest.mark.parametrize(
    "make",
    [
        lambda: deep_networks.decoder(SMALL),
        lambda: deep_networks.decoder(SMALL, is_scanned=True),
        lambda: deep_networks.convnet(blocks=6, width=16, batch=16),
        lambda: deep_networks.recurrence(steps=101, width=64),
    ],
    ids=["decoder", "scan", "convnet", "recurrence"],
)
@pytest.mark.slow
def test_the_least_is_under_the_experts(make):
    network = make()
    ours = precision_lower(network.gradient(), MIN, target="cpu-bf16").lower(*network.arguments)
    used = ours.compile().memory_analysis().temp_size_in_bytes
    assert used <= held(jax.jit(network.expert_gradient()), *network.arguments)
    assert flops(ours) <= 1.4 * flops(jax.jit(network.gradient()).lower(*network.arguments))


def test_skip_connections():
    params = convnets.init_unet((16, 32, 64), classes=4)
    args = params, shape(16, 64, 64, 3), labels(16, 64, 64)
    assert share(jax.grad(convnets.unet_loss), *args, policy=MIN, target="cpu") < 0.7


def test_dropout_keeps_no_masks():
    assert share(jax.grad(residual_loss), *residual(), jax.random.key(0), policy=MIN) < 0.3


def test_a_ranking_is_never_taken_twice():
    def loss(weights, x):
        for up, down in weights:
            hidden = x @ up
            x = x + jnp.take_along_axis(jnp.tanh(hidden), hidden.argsort(-1), -1) @ down
        return jnp.square(x).mean()

    text = precision_lower(jax.grad(loss), MIN).lower(*residual()).as_text()
    assert text.count("stablehlo.dot_general") + text.count("$matmul$") > 3 * 16
    assert text.count("stablehlo.sort") == 8


@pytest.mark.parametrize("unroll", [False, True])
def test_gradient_accumulation(unroll):
    def step(weights, x):
        def add(total, batch):
            return jax.tree.map(jnp.add, total, jax.grad(residual_loss)(weights, batch)), None

        zeros = jax.tree.map(jnp.zeros_like, weights)
        return lax.scan(add, zeros, x.reshape(3, -1, 32), unroll=unroll)[0]

    one_batch = held(jax.jit(jax.grad(residual_loss)), *residual(rows=1024))
    assert held(precision_lower(step, MIN), *residual(rows=3072)) < 0.6 * one_batch


def test_an_optimizer_still_updates_in_place():
    optimizer, weights = optax.adam(1e-3), [(shape(256, 256), shape(256, 256))] * 8

    def step(weights, state, x):
        updates, state = optimizer.update(jax.grad(residual_loss)(weights, x), state)
        return optax.apply_updates(weights, updates), state

    lowered = precision_lower(step, MIN, target="cpu-bf16", donate_argnums=(0, 1))
    all_weights = 16 * 4 * 256**2
    assert (
        held(lowered, weights, jax.eval_shape(optimizer.init, weights), shape(64, 256))
        < all_weights / 2
    )


LAYOUTS = ["data", "fully", "tensor", "inside", "outside"]


def sharded_gradient(layout):
    mesh = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    rows, columns, whole = jax.P("d"), jax.P(None, "d"), jax.P()
    up, down, batch = {"fully": (rows, rows, rows), "tensor": (columns, rows, whole)}.get(
        layout, (whole, whole, rows)
    )
    placed = jax.tree.map(functools.partial(jax.NamedSharding, mesh), ([(up, down)] * 8, batch))
    args = jax.device_put(residual(), placed)
    each = functools.partial(jax.shard_map, mesh=mesh, in_specs=(whole, rows), out_specs=whole)

    def mean(weights, x):
        return lax.pmean(residual_loss(weights, x), "d")

    steps = {"inside": each(jax.grad(mean)), "outside": jax.grad(each(mean))}
    return steps.get(layout, jax.grad(residual_loss)), args


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_estimate_is_for_each_device(layout, request):
    if layout == "outside" and has_early_cpu_backend():
        request.applymarker(pytest.mark.xfail(reason="it is 1.9× the compiler's figure there"))
    step, args = sharded_gradient(layout)
    roomy = precision_lower(step, Policy(collectives=False, matmul="off"))
    before, used = roomy.report(*args).memory, held(roomy, *args)
    assert 0.7 * used < before.temporaries < 1.6 * used


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_a_budget_is_for_each_device(layout):
    step, args = sharded_gradient(layout)
    roomy = precision_lower(step, Policy(collectives=False, matmul="off"))
    used = held(roomy, *args)
    counted = roomy.lower(*args).compile().memory_analysis()
    budget = counted.argument_size_in_bytes + counted.output_size_in_bytes + 0.6 * used
    on_the_wire = precision_lower(step, Policy(memory_budget="min"))
    assert held(on_the_wire, *args) <= 0.6 * used
    tight = precision_lower(step, Policy(collectives=False, matmul="off", memory_budget=budget))
    assert 0.2 * used < held(tight, *args) <= 0.6 * used
    assert error(tight(*args), jax.jit(step)(*args)) < 1e-5


def test_a_shard_map_for_each_layer():
    mesh = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), (jax.P(None, "d"), jax.P("d"))), out_specs=jax.P())
    def layer(x, weights):
        return x + lax.psum(jax.nn.gelu(x @ weights[0]) @ weights[1], "d")

    step = jax.grad(lambda weights, x: jnp.square(functools.reduce(layer, weights, x)).mean())
    args = (
        [(normal(32, 256, seed=n) / 6, normal(256, 32, seed=n) / 32) for n in range(12)],
        normal(1024, 32),
    )
    lowered = precision_lower(step, Policy(matmul="off", collectives=False, memory_budget="min"))
    assert held(lowered, *args) < 0.6 * held(jax.jit(step), *args)
    assert error(lowered(*args), jax.jit(step)(*args)) < 1e-5


def test_a_second_gradient_through_the_same_ops():
    def penalty(weights, x):
        return jnp.square(jax.grad(residual_loss, 1)(weights, x)).sum()

    args, step = residual(layers=4), jax.grad(penalty)
    lowered = precision_lower(step, Policy(matmul="off", memory_budget="min"))
    assert error(lowered(*args), jax.jit(step)(*args)) < 1e-5
    assert held(lowered, *args) < held(jax.jit(step), *args)


def test_roundings_do_not_depend_on_the_budget():
    step, args = jax.grad(residual_loss), residual()
    # An early backend skips some roundings of its own accord, wherever it fuses their casts.
    options = {"xla_allow_excess_precision": False} if has_early_cpu_backend() else {}
    roomy, least = (
        precision_lower(step, Policy(matmul="all", memory_budget=b), compiler_options=options)
        for b in ("off", "min")
    )
    assert "recomputed" in codes(least, *args)
    assert error(least(*args), roomy(*args)) < 0.1 * error(roomy(*args), jax.jit(step)(*args))


@pytest.mark.parametrize(
    "sizes, options",
    [((64, 512, 12, 64), {"is_causal": True}), ((1024, 128, 4, 16), {}), ((192, 196, 12, 32), {})],
)
def test_many_short_sequences_are_tiled(sizes, options):
    def loss(*qkv):
        return jnp.square(jax.nn.dot_product_attention(*qkv, **options)).sum()

    assert share(jax.grad(loss, (0, 1, 2)), *[shape(*sizes)] * 3) < 0.35


def adapted_loss(adapters, blocks, table, x, targets):
    for (a, b), (up, down) in zip(adapters, blocks, strict=True):
        x = x + x @ a @ b + jax.nn.relu(x @ up) @ down
    return entropy(x @ table.T, targets).mean()


@pytest.mark.parametrize(
    "rows, width, words", [(256, 768, 50257), (128, 1024, 32000), (512, 1024, 1000)]
)
def test_frozen_weights_are_not_all_copied(rows, width, words):
    adapters = [(shape(width, 8), shape(8, width))] * 6
    blocks = [(shape(width, 4 * width), shape(4 * width, width))] * 6
    args = adapters, blocks, shape(words, width), shape(rows, width), labels(rows)
    step = jax.grad(adapted_loss)
    ours = held(precision_lower(step, target="cpu-bf16"), *args)
    assert ours <= held(jax.jit(step), *args) + 2**23


def test_weights_that_are_cast_in_slices_give_the_same_result():
    args = [], [], normal(32771, 256) / 16, normal(72, 256), jnp.arange(72) * 400
    step = jax.value_and_grad(adapted_loss, 3)
    sliced, whole = (
        precision_lower(step, Policy(matmul="all", memory_budget=b)) for b in ("min", "off")
    )
    assert "weights-sliced" in codes(sliced, *args)
    assert error(sliced(*args)[1], whole(*args)[1]) < 1e-4


def test_with_room_to_spare_a_loop_casts_its_weights_once():
    def generate(w, x):
        return lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=8)[0]

    for budget in ("auto", "min"):
        step = precision_lower(
            generate, Policy(matmul="all", memory_budget=budget), target="cpu-bf16"
        )
        assert ("weights-sliced" in codes(step, shape(4096, 4096), shape(128, 4096))) == (
            budget == "min"
        )


def test_large_weights_that_enter_a_shard_map():
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    head = jax.shard_map(
        lambda w, x: x @ w, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d")
    )
    args = normal(256, 32768), normal(160, 256)
    assert error(precision_lower(head, Policy(matmul="all"))(*args), args[1] @ args[0]) < 0.01


def head_loss(table, h, targets):
    return entropy(h @ table.T, targets).mean()


@pytest.mark.parametrize(
    "rows, width, words", [(2048, 768, 50257), (3000, 512, 32000), (4096, 1024, 65536)]
)
def test_few_rows_of_many_logits(rows, width, words):
    args = shape(words, width), shape(rows, width), labels(rows)
    assert share(jax.grad(head_loss, (0, 1)), *args) < 0.42


def test_a_gradient_that_is_added_in_slices_is_the_same():
    args = normal(16411, 288) / 16, normal(1100, 288), jnp.arange(1100) * 14
    step = jax.grad(head_loss, (0, 1))
    lowered = precision_lower(step, Policy(matmul="off"))
    assert lowered.lower(*args).as_text().count("stablehlo.while") > 2
    assert error(lowered(*args), jax.jit(step)(*args)) < 1e-5


def at_labels(logits, targets):
    return logits.at[jnp.arange(len(targets)), targets]


MARGINS = {
    "added": lambda z, y: at_labels(z, y).add(-0.35),
    "scaled": lambda z, y: 30 * at_labels(z / 30, y).subtract(0.01),
    "multiplied": lambda z, y: at_labels(z, y).multiply(0.9, unique_indices=True),
    "angular": lambda z, y: at_labels(z, y).set(jnp.cos(at_labels(z, y).get() + 0.5)),
}


@pytest.mark.parametrize("margin", MARGINS)
def test_a_margin_on_the_label(margin):
    step = jax.grad(lambda w, h, y: entropy(MARGINS[margin](h @ w, y), y).mean())
    assert share(step, shape(64, 32768), shape(8192, 64), labels(8192)) < 0.3
    args = normal(8, 512), normal(512, 8), jnp.arange(512)[::-1]
    small = precision_lower(step, Policy(matmul="off", memory_budget="min"))
    assert "logits-tiled" in codes(small, *args)
    assert error(small(*args), jax.jit(step)(*args)) < 1e-5


@pytest.mark.parametrize("way", ["gradient", "value too", "mean outside", "unchecked", "explicit"])
def test_the_gradient_of_a_shard_map(way):
    kind = jax.sharding.AxisType["Explicit" if way == "explicit" else "Auto"]
    mesh = jax.make_mesh((2,), ("d",), axis_types=(kind,))
    specs = {"mesh": mesh, "in_specs": (jax.P(), jax.P("d"), jax.P("d"))}
    placed = [jax.NamedSharding(mesh, spec) for spec in specs["in_specs"]]
    if way == "mean outside":
        rows = jax.shard_map(lambda w, h, y: entropy(h @ w, y), out_specs=jax.P("d"), **specs)
        step = jax.grad(lambda *args: rows(*args).mean())
    else:
        loss = jax.shard_map(
            lambda w, h, y: lax.pmean(entropy(h @ w, y).mean(), "d"),
            out_specs=jax.P(),
            check_vma=way != "unchecked",
            **specs,
        )
        step = (jax.value_and_grad if way == "value too" else jax.grad)(loss)
    large = shape(64, 32768), shape(8192, 64), labels(8192)
    large = [each.update(sharding=at) for each, at in zip(large, placed, strict=True)]
    args = jax.device_put([normal(8, 512), normal(1024, 8), jnp.arange(1024) // 2], placed)
    small = precision_lower(step, Policy(matmul="off", collectives=False, memory_budget="min"))
    with jax.set_mesh(mesh):
        assert share(step, *large, target="cpu") < 0.3
        assert "shard-maps-joined" in codes(small, *args)
        assert error(small(*args), jax.jit(step)(*args)) < 1e-5
