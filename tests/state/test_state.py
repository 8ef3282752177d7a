"""What counts as state, and how its updates are rounded."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import NamedSharding

from bf16lower import Policy, PrecisionWarning, precision_lower, to_bf16
from support import BF16, decisions, f64, gpu_text, normal, same_bits

ONES = np.ones(4096, BF16)
MESH = jax.make_mesh((4, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)


def repeat(step, state, count):
    for _ in range(count):
        state = jax.block_until_ready(step(state))
    return state


def nudge(w):
    return w + 1e-4


def half_step(w):
    return w + 2**-8


def test_a_decay_rate_that_rounds_to_one():
    adam = optax.scale_by_adam()
    step = precision_lower(lambda state: adam.update(jnp.asarray(ONES), state)[1])
    nu = repeat(step, to_bf16(adam.init(jnp.ones(4096))), 3000).nu
    assert f64(nu).mean() == pytest.approx(0.9503, abs=0.01)


@pytest.mark.parametrize(
    ("update", "calls", "right", "tolerance"),
    [
        (lambda e: 0.999 * e + 0.001 * 2, 2000, 1.8648, 0.01),
        (lambda w: w * (1 - 1e-4), 1000, 0.9048, 0.005),
        (nudge, 1000, 1.1, 0.005),
    ],
)
def test_small_updates_add_up(update, calls, right, tolerance):
    called = f64(repeat(precision_lower(update), ONES, calls))
    looped = precision_lower(lambda w: lax.fori_loop(0, calls, lambda _, w: update(w), w))(ONES)
    for result in (called, f64(looped)):
        assert result.mean() == pytest.approx(right, abs=tolerance)
    if update is nudge:
        assert called.std() < 0.04 and f64(looped).std() < 0.04


@pytest.mark.parametrize(
    ("rate", "words"), [(0.999, "exactly 1"), (0.996, "rounded to bf16 already")]
)
def test_a_rate_that_was_rounded_anyway_stays_and_is_warned_of(rate, words):
    step = precision_lower(lambda w, u: jnp.asarray(rate, BF16) * w + jnp.asarray(0.003, BF16) * u)
    with pytest.warns(PrecisionWarning, match=words):
        result = repeat(lambda w: step(w, 0 * ONES), ONES, 100)
    assert f64(result).mean() == pytest.approx(f64(jnp.asarray(rate, BF16)) ** 100, abs=1e-3)


OPTIMIZERS = {
    "sgd": lambda: optax.sgd(3e-4, momentum=0.9),
    "adamw": lambda: optax.adamw(2e-4),
    "lion": lambda: optax.lion(2e-4),
    "adafactor": lambda: optax.adafactor(1e-3, min_dim_size_to_factor=16),
    "lamb": lambda: optax.lamb(1e-3),
    "multi_steps": lambda: optax.MultiSteps(optax.adamw(4e-4), 2),
    "apply_if_finite": lambda: optax.apply_if_finite(optax.adamw(2e-4), 3),
    "ema": lambda: optax.chain(optax.adamw(2e-4), optax.ema(0.9)),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adamw)(2e-4),
    "mu_dtype": lambda: optax.adamw(2e-4, mu_dtype=BF16),
}
X = normal(128, 32, seed=2)
Y = X @ normal(32, 32, seed=3) / 4


def regression(params):
    hidden = jnp.tanh(X.astype(params["a"].dtype) @ params["a"])
    return jnp.square((hidden @ params["b"]).astype(jnp.float32) - Y).mean() * 8


def train(optimizer, loss, params, wrap, cast):
    def step(state):
        params, opt_state = state
        updates, opt_state = optimizer.update(jax.grad(loss)(params), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    state, step = cast((params, optimizer.init(params))), wrap(step)
    final = repeat(step, state, 300)
    return float(loss(jax.tree.map(jnp.float32, final[0]))), step, state, final


@pytest.mark.filterwarnings("ignore:.*inner_state.*comes back as f32")  # inject_hyperparams
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow
def test_training_in_bf16_state_matches_f32(name):
    params = {"a": normal(32, 32) / 4, "b": normal(32, 32, seed=1) / 4}
    optimizer = OPTIMIZERS[name]()
    exact = train(optimizer, regression, params, jax.jit, lambda tree: tree)[0]
    ours, step, _, final = train(optimizer, regression, params, precision_lower, to_bf16)
    assert exact < 0.9 * regression(params)
    assert ours == pytest.approx(exact, rel=0.01)
    held = [x for x in jax.tree.leaves(final) if x.dtype == BF16 and x.size > 1]
    assert len(step.report(final).state) == len(held) >= 4
    if name in ("sgd", "adamw"):
        assert train(optimizer, regression, params, jax.jit, to_bf16)[0] > 1.05 * exact


class Stack(nn.Module):
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, x):
        def layer(module, x, _):
            types = {"dtype": self.dtype, "param_dtype": self.dtype}
            return x + nn.tanh(nn.Dense(32, **types)(nn.LayerNorm(**types)(x))), None

        scan = nn.scan(layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return scan(self, x.astype(self.dtype), None)[0]


def test_a_scanned_flax_model():
    def loss(params):
        dtype = jax.tree.leaves(params)[0].dtype
        return jnp.square(Stack(dtype).apply(params, X).astype(jnp.float32) - Y).mean()

    params, adam = Stack(jnp.float32).init(jax.random.key(0), X), optax.adamw(2e-4)
    exact = train(adam, loss, params, jax.jit, lambda tree: tree)[0]
    ours, step, state, _ = train(adam, loss, params, precision_lower, to_bf16)
    assert ours == pytest.approx(exact, rel=0.01)
    text = step.lower(state).as_text()
    assert "9.990000e-01> : tensor<f32>" in text
    assert re.search(r"stablehlo.tanh .*128x32xbf16", text)


def test_batch_statistics_held_in_bf16():
    def track(stats, x):
        return {"mean": 0.999 * stats["mean"] + 0.001 * x.mean(0)}

    step, x = precision_lower(track), np.full((4, 4096), 2, BF16)
    stats = repeat(lambda stats: step(stats, x), {"mean": ONES}, 2000)
    assert f64(stats["mean"]).mean() == pytest.approx(1.8648, abs=0.01)


def test_a_sparse_update_touches_only_its_rows_and_copies_no_table():
    def update(table, ids, rows):
        return table.at[ids].add(rows)

    ids, rows = np.array([5, 9, 5, 5, 4000, -1]), np.full((6, 512), 2**-12, BF16)
    table, step = np.ones((256, 512), BF16), precision_lower(update)
    assert "256x512xf32" not in gpu_text(update, table, ids, rows)
    means = f64(repeat(lambda table: step(table, ids, rows), table, 256)).mean(1)
    np.testing.assert_allclose(means[[5, 9, 255]], [1 + 3 / 16, 1 + 1 / 16, 1 + 1 / 16], atol=0.006)
    assert (np.delete(means, [5, 9, 255]) == 1).all()


def test_an_update_scanned_over_layers_copies_no_stack():
    def update(stack):
        return lax.scan(lambda _, w: (None, half_step(w)), None, stack)[1]

    stack = np.ones((3, 4096), BF16)
    assert "3x4096xf32" not in gpu_text(update, stack)
    layers = f64(precision_lower(update)(stack))
    assert abs(np.corrcoef(layers) - np.eye(3)).max() < 0.08


def test_a_value_that_is_selected_unchanged_keeps_its_bits():
    step = precision_lower(lambda w, go: jnp.where(go, half_step(w), w))
    w = np.arange(0x100, 0x7F80, dtype=np.uint16).view(BF16)
    assert same_bits(step(w, False), w) and not same_bits(step(w, True), w)


@pytest.mark.parametrize(
    "fun",
    [
        lambda x, w: x + jax.nn.gelu(x @ w) @ w,
        lambda x, w: x / w[0, 0],
        lambda x, w: jax.nn.log_softmax(x),
        lambda x, w: lax.dynamic_update_slice(x, (x @ w)[:1] * 0.1, (3, 0)),
        lambda x, w: lax.scan(lambda x, _: (x + jnp.tanh(x @ w), None), x, length=2)[0],
        lambda x, w: x - x.mean(1, keepdims=True),
    ],
)
def test_a_function_without_state_is_pure_and_needs_no_key(fun):
    lowered, args = precision_lower(fun), (normal(32, 32, dtype=BF16),) * 2
    assert lowered.report(*args).state == ()
    assert same_bits(lowered(*args), lowered(*args))
    assert same_bits(jax.jit(lowered)(*args), lowered(*args))


def test_evidence_for_state():
    def add(p, u):
        return jax.tree.map(jnp.add, p, u)

    assert precision_lower(add).report({"w": ONES}, {"w": ONES}).state == ("p['w']",)
    assert precision_lower(add, donate_argnums=0).report(ONES, ONES).state == ("p",)
    assert precision_lower(add, state=1).report(ONES, u=ONES).state == ("u",)
    assert precision_lower(nudge, state=()).report(ONES).state == ()
    (doubt,) = decisions(precision_lower(add).report(ONES, ONES), "kept")
    assert "state=" in doubt.remedy
    (warning,) = decisions(precision_lower(lambda w: nudge(w.astype("f4"))).report(ONES), "warning")
    assert "comes back as f32" in warning.reason


def test_named_state_may_pass_through_any_op():
    for update in (lambda w: jnp.sqrt(w * w + 2**-7), lambda w: w[::-1].cumsum() / 3):
        step = precision_lower(update, state=(0,))
        assert not same_bits(step(ONES), step(ONES))


def test_the_noise_contract():
    step, twin = precision_lower(half_step), precision_lower(half_step)
    first, second = step(ONES), step(ONES)
    assert step.rounding_step == 2 and not same_bits(first, second)
    for key in (1, np.int64(1), jnp.int32(1)):
        assert same_bits(twin(ONES, rounding_key=key), second)
    assert twin.rounding_step == 0
    keyed = [twin(ONES, rounding_key=jax.random.key(seed)) for seed in (8, 8, 9)]
    assert same_bits(keyed[0], keyed[1]) and not same_bits(keyed[0], keyed[2])
    assert not same_bits(precision_lower(half_step, seed=1)(ONES), first)
    assert not same_bits(precision_lower(lambda w: half_step(w))(ONES), first)
    assert not same_bits(*precision_lower(lambda a, b: (half_step(a), half_step(b)))(ONES, ONES))


def test_a_resumed_run_equals_an_unbroken_one():
    stopped, resumed = precision_lower(nudge), precision_lower(nudge)
    halfway = repeat(stopped, ONES, 20)
    resumed.rounding_step = np.asarray(stopped.rounding_step)
    assert same_bits(repeat(resumed, halfway, 20), repeat(precision_lower(nudge), ONES, 40))


def test_a_compiled_object_shares_the_counter():
    step = precision_lower(half_step)
    compiled = step.lower(ONES).compile()
    step.report(ONES), step.eval_shape(ONES), step.trace(ONES)
    assert step.rounding_step == 0
    assert same_bits(compiled(ONES), step(ONES, rounding_key=0)) and step.rounding_step == 1
    assert same_bits(compiled(ONES, rounding_key=5), step(ONES, rounding_key=5))
    assert len(compiled.input_shardings[0]) == len(compiled.args_info[0]) == 1


def test_an_outer_trace_needs_a_key():
    step = precision_lower(half_step)
    for outer in (jax.jit(step), lambda w: lax.scan(lambda w, _: (step(w), 0), w, length=2)):
        with pytest.raises(ValueError, match=r"rounding_key=.*state=\(\).*nearest"):
            outer(ONES)
    assert jax.eval_shape(step, ONES).dtype == BF16
    assert same_bits(jax.jit(step)(ONES, rounding_key=3), step(ONES, rounding_key=3))


def test_rounding_for_every_cast_and_for_none():
    nearest = precision_lower(half_step, Policy(rounding="nearest"))
    with pytest.warns(PrecisionWarning, match="rounded to nearest"):
        assert same_bits(jax.jit(nearest)(ONES), ONES)
    assert "nearest" in decisions(nearest.report(ONES), "warning")[0].reason
    every, x = Policy(rounding="stochastic", matmul="all"), jnp.full((64, 64), 1 + 2**-9)
    for fun in (lambda x: x.astype(BF16), lambda x: x @ jnp.eye(64)):
        assert f64(precision_lower(fun, every)(x)).mean() == pytest.approx(1 + 2**-9, abs=3e-4)


def test_lanes_draw_different_bits():
    step, lanes = precision_lower(half_step), np.ones((2, 4096), BF16)
    assert not same_bits(*jax.vmap(step)(lanes))
    assert not same_bits(*jax.vmap(lambda key: step(ONES, rounding_key=key))(jnp.arange(2)))
    sweep = precision_lower(lambda w, rate: w + rate)
    assert not same_bits(*jax.vmap(sweep, (None, 0))(ONES, jnp.full(2, 2**-8, BF16)))


def test_sharding_an_update_does_not_change_its_bits():
    step = precision_lower(lambda w, g: w - 1e-3 * g)
    args = normal(16, 64, dtype=BF16), normal(16, 64, seed=1, dtype=BF16)
    sharded = jax.device_put(args, NamedSharding(MESH, jax.P("a", "b")))
    assert same_bits(step(*sharded, rounding_key=4), step(*args, rounding_key=4))


@pytest.mark.parametrize("is_inside", [True, False])
def test_replicas_stay_equal_and_shards_differ(is_inside):
    def update(w, g):
        return w + 1e-4 * lax.pmean(g, "b")

    def on_mesh(fun):
        specs = {"in_specs": (jax.P("a"), jax.P(("a", "b"))), "out_specs": jax.P("a")}
        return jax.shard_map(fun, mesh=MESH, **specs)

    g = np.ones(8192, BF16)
    if is_inside:
        step = precision_lower(on_mesh(update))
    else:
        inner = precision_lower(update)

        def step(w, g, rounding_key):
            return on_mesh(lambda w, g: inner(w, g, rounding_key=rounding_key))(w, g)

        step = jax.jit(step)
    w = jax.device_put(ONES, NamedSharding(MESH, jax.P("a")))
    for number in range(1000):
        w = jax.block_until_ready(step(w, g, rounding_key=number))
    shards = {}
    for shard in w.addressable_shards:
        shards.setdefault(shard.index[0].start, set()).add(np.asarray(shard.data).tobytes())
    assert [len(copies) for copies in shards.values()] == [1] * 4
    assert len(set.union(*shards.values())) == 4
    assert f64(w).mean() == pytest.approx(1.1, abs=0.005)


def test_state_in_a_ref():
    def update(ref):
        ref[...] = nudge(ref[...])

    ref, step = jax.new_ref(jnp.asarray(ONES)), precision_lower(update)
    for _ in range(200):
        step(ref)
    assert f64(ref[...]).mean() == pytest.approx(1.02, abs=0.002)
    assert step.report(ref).state == ("ref",)


def test_a_proximal_step_is_state():
    def shrink(w):
        stepped = w - 1e-4
        return jnp.sign(stepped) * jnp.maximum(jnp.abs(stepped) - 1e-4, 0)

    step, w = precision_lower(shrink), jnp.ones(4096, BF16)
    for _ in range(250):
        w = step(w)
    assert w.mean(dtype=jnp.float32) == pytest.approx(0.95, abs=0.003)


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [
        (optax.rmsprop(1e-4, centered=True), "can make negative"),
        (optax.sm3(1e-3), "more than arithmetic"),
        (optax.adamw(1e-3), ""),
    ],
)
def test_state_that_bf16_serves_badly_is_reported(optimizer, words):
    def step(state, gradient):
        updates, inner = optimizer.update(gradient, state["inner"], state["w"])
        return {"w": optax.apply_updates(state["w"], updates), "inner": inner}

    w = jnp.ones((8, 16))
    report = precision_lower(step).report(*to_bf16(({"w": w, "inner": optimizer.init(w)}, w)))
    doubts = [d.reason for d in report.decisions if d.action in ("kept", "warning")]
    assert bool(doubts) == bool(words) and words in "".join(doubts)
