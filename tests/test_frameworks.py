import functools
import re
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from bf16lower import DynamicLossScale, Policy, precision_lower, to_bf16

pytestmark = pytest.mark.checked

FORCED = Policy(matmul="all")


def normal(*shape, scale=1.0):
    return np.random.default_rng(shape).normal(0, scale, shape).astype(np.float32)


def flat(tree):
    return np.concatenate([np.ravel(leaf).astype(np.float64) for leaf in jax.tree.leaves(tree)])


def relative_error(got, want):
    return np.linalg.norm(flat(got) - flat(want)) / np.linalg.norm(flat(want))


# Each step takes 1e-4 from weights of 1, which nearest rounding to bf16 would lose.
X, STEPS = normal(32, 64) * 0.01 + 1, 40
SGD = optax.sgd(1e-4 * 64)


def linen_job():
    model = nn.Dense(64, use_bias=False, kernel_init=nn.initializers.ones)
    params = model.init(jax.random.key(0), X)
    state = to_bf16(TrainState.create(apply_fn=model.apply, params=params, tx=SGD))

    @precision_lower(FORCED)
    def step(state, x):
        grads = jax.grad(lambda params: state.apply_fn(params, x).mean())(state.params)
        return state.apply_gradients(grads=grads)

    return step, state


def assert_small_steps_added_up(weights):
    assert weights.dtype == jnp.bfloat16
    assert flat(weights).mean() == pytest.approx(1 - STEPS * 1e-4, abs=3e-4)


def test_linen():
    step, state = linen_job()
    for _ in range(STEPS):
        state = step(state, X)
    assert_small_steps_added_up(state.params["params"]["kernel"])
    report = step.report(state, X)
    assert report.narrowed_share == 1
    assert {one.source.file for one in report.decisions if one.source} == {__file__}


def nnx_job():
    model = nnx.Linear(64, 64, use_bias=False, kernel_init=nn.initializers.ones, rngs=nnx.Rngs(0))

    @nnx.jit
    @precision_lower(FORCED)
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: model(x).mean())(model)
        optimizer.update(model, grads)
        return loss

    return step, model, nnx.Optimizer(model, SGD, wrt=nnx.Param)


def test_nnx_with_f32_weights_needs_no_key():
    step, model, optimizer = nnx_job()
    loss = step(model, optimizer, X)
    assert float(loss) == pytest.approx(flat(X.astype(jnp.bfloat16)).mean() * 64, rel=1e-6)
    assert optimizer.step[...] == 1
    np.testing.assert_allclose(model.kernel[...], 1 - 1e-4, atol=2e-6)


def test_nnx_with_bf16_weights():
    step, model, optimizer = nnx_job()
    nnx.update((model, optimizer), to_bf16(nnx.state((model, optimizer))))
    for _ in range(STEPS):
        step(model, optimizer, X)
    assert_small_steps_added_up(model.kernel[...])


@pytest.mark.parametrize(
    "make",
    [
        lambda: eqx.nn.Linear(64, 8, key=jax.random.key(0)),
        lambda: nnx.Linear(64, 8, rngs=nnx.Rngs(0)),
    ],
    ids=["equinox", "nnx"],
)
def test_a_module_goes_through_the_stages_as_under_jit(make):
    predict, args = precision_lower(lambda model, x: model(x), FORCED), (make(), X[0])
    want = predict(*args)
    assert predict.eval_shape(*args).shape == want.shape
    np.testing.assert_array_equal(predict.lower(*args).compile()(*args), want)
    np.testing.assert_array_equal(jax.export.export(predict)(*args).call(*args), want)


def test_a_compiled_step_updates_an_nnx_model():
    def nudge(model, size, x):
        model.bias[...] += size * x

    model = to_bf16(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    x = jnp.ones((), jnp.bfloat16)
    precision_lower(nudge, static_argnums=1).lower(model, 0.125, x).compile()(model, x)
    np.testing.assert_array_equal(flat(model.bias[...]), 0.125)


def test_a_compiled_function_takes_a_module_that_holds_functions():
    model = eqx.nn.MLP(64, 8, 8, 1, key=jax.random.key(0))
    predict = precision_lower(lambda model, x: model(x))
    assert predict.eval_shape(model, X[0]).shape == (8,)
    np.testing.assert_allclose(predict.lower(model, X[0]).compile()(model, X[0]), model(X[0]), 1e-5)


def equinox_job():
    linear = eqx.nn.Linear(64, 64, use_bias=False, key=jax.random.key(0))
    linear = eqx.tree_at(lambda layer: layer.weight, linear, jnp.ones((64, 64)))
    model = eqx.nn.Sequential([linear, eqx.nn.Lambda(jax.nn.relu)])  # A leaf that is a function.

    @eqx.filter_jit
    @precision_lower(FORCED)
    def step(model, opt_state, x):
        loss, grads = eqx.filter_value_and_grad(lambda model: jax.vmap(model)(x).mean())(model)
        updates, opt_state = SGD.update(grads, opt_state)
        return eqx.apply_updates(model, updates), opt_state, loss

    return step, model, SGD.init(eqx.filter(model, eqx.is_array))


def test_equinox_with_f32_weights_needs_no_key():
    step, model, opt_state = equinox_job()
    model, _, loss = step(model, opt_state, X)
    assert float(loss) == pytest.approx(flat(X.astype(jnp.bfloat16)).mean() * 64, rel=1e-6)
    np.testing.assert_allclose(model[0].weight, 1 - 1e-4, atol=2e-6)


def test_equinox_with_bf16_weights():
    step, *state = equinox_job()
    state = to_bf16(state)
    with pytest.raises(Exception, match="rounding_key="):  # SGD has no step counter.
        step(*state, X)
    for number in range(STEPS):
        *state, _ = step(*state, X, rounding_key=np.asarray(number))
    assert_small_steps_added_up(state[0][0].weight)


def test_a_run_resumed_with_orbax_gives_the_same_bits(tmp_path):
    step, state = linen_job()
    state = step(step(state, X), X)
    resumed, blank = linen_job()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", {"state": state, "rounding_step": step.rounding_step})
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", {"state": blank, "rounding_step": 0})
    want = flat(step(state, X))
    assert (flat(resumed(restored["state"], X)) != want).any(), "the counter matters"
    resumed.rounding_step = restored["rounding_step"]
    np.testing.assert_array_equal(flat(resumed(restored["state"], X)), want)


def attention(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def ragged(x, experts):
    return lax.ragged_dot(x, experts, jnp.array([70, 0, 58]))


def mixture_of_experts(x, router, experts):
    gates, chosen = lax.top_k(jax.nn.softmax(x @ router), 2)
    weights = (jax.nn.one_hot(chosen, len(experts)) * gates[..., None]).sum(1)
    return (jax.nn.gelu(jnp.einsum("ti,eio->teo", x, experts)) * weights[..., None]).sum(1)


def rematerialized(policy):
    @functools.partial(jax.checkpoint, policy=policy)
    def block(x, w):
        return jnp.tanh(checkpoint_name(jnp.tanh(x @ w), "hidden") @ w)

    return block


OFFLOAD = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=["hidden"],
    offload_src="device",
    offload_dst="pinned_host",
)
MLP = normal(128, 64), normal(64, 64, scale=1 / 8)
EXPERTS = normal(3, 64, 64, scale=1 / 8)


def exact_in_bf16(array):
    return array.astype(jnp.bfloat16).astype(np.float32)


@pytest.mark.parametrize(
    ("part", "arguments"),
    [
        (attention, (normal(1, 64, 4, 64), *normal(2, 1, 64, 2, 64))),
        (ragged, (MLP[0], EXPERTS)),
        # Rounding the router's operands could change a choice between two close experts.
        (mixture_of_experts, (*map(exact_in_bf16, (MLP[0], MLP[1][:, :3])), EXPERTS)),
        (rematerialized(jax.checkpoint_policies.dots_saveable), MLP),
        (rematerialized(OFFLOAD), MLP),
    ],
    ids=["attention", "ragged_dot", "experts", "remat", "offload"],
)
def test_transformer_parts_are_narrowed_in_both_directions(part, arguments):
    gradient = jax.grad(lambda arguments: jnp.square(part(*arguments)).sum())
    lowered = precision_lower(gradient, FORCED)
    assert lowered.report(arguments).narrowed_share > 0.98
    assert 1e-4 < relative_error(lowered(arguments), jax.jit(gradient)(arguments)) < 2e-2


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_ragged_dot_takes_bf16_operands_on_accelerators(platform):
    traced = precision_lower(ragged, FORCED).trace(MLP[0], EXPERTS)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    (operands,) = re.findall(r"(?:ragged_dot|dot_general).*: \((.*)\) ->", text)
    assert operands.count("xbf16>") == 2


def test_a_ref_is_updated_in_place():
    @precision_lower(FORCED)
    def accumulate(total, x, w):
        total[...] += x @ w

    total = jax.new_ref(jnp.zeros((128, 64)))
    accumulate(total, *MLP)
    accumulate(total, *MLP)
    assert 1e-4 < relative_error(total[...], 2 * MLP[0] @ MLP[1]) < 1e-2


def test_an_fp8_matmul_keeps_its_dtypes_and_is_listed():
    def product(x, w):
        x, w = x.astype(jnp.float8_e4m3fn), w.astype(jnp.float8_e4m3fn)
        return jnp.dot(x, w, preferred_element_type=jnp.float32)

    lowered = precision_lower(product, FORCED)
    assert "bf16" not in lowered.lower(*MLP).as_text().replace("bf16lower", "")
    assert [one.action for one in lowered.report(*MLP).decisions] == ["already-narrow"]
    np.testing.assert_array_equal(lowered(*MLP), jax.jit(product)(*MLP))


def test_a_pallas_call_keeps_its_dtypes():
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    def model(x, w):
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x @ w, w)

    traced = precision_lower(model, FORCED).trace(normal(128, 128), normal(128, 128))
    lines = traced.lower(lowering_platforms=("tpu",)).as_text().splitlines()
    (call,) = (line.rpartition(" : ")[2] for line in lines if "@tpu_custom_call" in line)
    (dot,) = (line for line in lines if "dot_general" in line)
    assert "bf16" not in call
    assert "xbf16>" in dot


@pytest.mark.parametrize(
    "target", ["tpu_custom_call", "__gpu$xla.gpu.triton", "__cudnn$fmhaSoftmax"]
)
def test_opaque_kernels_are_listed(target):
    def model(x):
        return jax.ffi.ffi_call(target, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    (decision,) = precision_lower(model, FORCED, target="gpu").report(X).decisions
    assert (decision.action, Path(decision.source.file).name) == ("kept", "test_frameworks.py")


@pytest.mark.parametrize(
    "policy", ["float32", FORCED, Policy(compute="float16", matmul="all")], ids=str
)
def test_eight_devices_train_as_one_does(policy):
    x = normal(256, 128)
    y = np.tanh(x[:, ::-1])
    weights = [normal(128, 256, scale=0.1), normal(256, 128, scale=0.1)]
    scale = DynamicLossScale(2.0**10)

    def loss(weights, x, y):
        return jnp.square(jnp.tanh(x @ weights[0]) @ weights[1] - y).mean()

    @precision_lower(policy)
    def step(weights, x, y):
        value, grads = jax.value_and_grad(lambda w: scale.scale(loss(w, x, y)))(weights)
        return jax.tree.map(lambda w, g: w - 2 * g, weights, scale.unscale(grads)), value

    def train(weights, x, y):
        for _ in range(30):
            weights, value = jax.block_until_ready(step(weights, x, y))
        return weights, float(scale.unscale(value))

    mesh = jax.make_mesh((8,), ("data",), axis_types=(AxisType.Auto,))
    sharded = (
        jax.device_put(weights, NamedSharding(mesh, P())),
        *jax.device_put((x, y), NamedSharding(mesh, P("data"))),
    )
    report = step.report(*sharded)
    assert (report.wire_bytes_after < report.wire_bytes_before) == (policy != "float32")
    one, eight = train(weights, x, y), train(*sharded)
    assert one[1] < loss(weights, x, y) / 3
    assert eight[1] == pytest.approx(one[1], rel=1e-2)
    assert np.abs(flat(eight[0]) - flat(one[0])).max() < 1e-2
