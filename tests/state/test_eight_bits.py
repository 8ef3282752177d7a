"""`with_8bit_state`."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest
from jax import P

from bf16lower import Policy, PrecisionWarning, precision_lower, to_bf16, with_8bit_state
from bf16lower_kernels import eight_bits
from support import error, f64, normal

X = normal(128, 64)
PARAMS = {
    "in": normal(64, 128, seed=1) / 8,
    "bias": jnp.zeros(128),
    "out": normal(128, 64, seed=2) / 11,
}
STORED = Path(__file__).parents[1] / "data" / "state-8bit-v1.npz"


def loss(params, x):
    return jnp.square(jax.nn.relu(x @ params["in"] + params["bias"]) @ params["out"] - x).mean()


def step_with(optimizer):
    def step(params, state, x):
        value, grads = jax.value_and_grad(loss)(params, x)
        updates, state = optax.with_extra_args_support(optimizer).update(
            grads, state, params, value=value
        )
        return optax.apply_updates(params, updates), state

    return step


def train(optimizer, jit=jax.jit, params=PARAMS, steps=60):
    step, state = jit(step_with(optimizer)), (params, optimizer.init(params))
    for _ in range(steps):
        state = step(*state, X)
    return state


def coded(state):
    return sum(leaf.dtype == jnp.int8 for leaf in jax.tree.leaves(state))


def round_trip(x, number=0):
    codes, scales = eight_bits.encode(jnp.asarray(x, "float32"), np.uint32(number), np.uint32(7))
    return eight_bits.decode(codes, scales)


@pytest.mark.parametrize("shape", [(4, 64), (100,), (64, 3), (33, 5, 7)])
def test_the_code_is_unbiased_and_near(shape):
    x = normal(*shape) * 10 ** normal(*shape, seed=1).clip(-2, 1)
    draws = f64(
        jax.vmap(lambda n: eight_bits.decode(*eight_bits.encode(x, n, n)))(
            np.arange(4096, dtype="uint32")
        )
    )
    assert error(draws[0], x) < 0.03
    assert np.all(np.abs(draws.mean(0) - x) <= 5 * np.ptp(draws, axis=0) / 128 + 1e-4 * np.abs(x))


def test_only_zero_becomes_zero():
    x = np.array([3e38, 1e-30, -1e-30, 0] * 8 + [0] * 32)
    assert np.array_equal(np.sign(round_trip(x)), np.sign(x))


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf])
def test_a_nan_shows_and_stays_in_its_block(bad):
    got = round_trip(normal(4, 96).at[2, 40].set(bad))
    assert not np.isfinite(got[2, 40]) and np.isfinite(got.at[2, 32:64].set(0)).all()


OPTIMIZERS = {
    "a schedule": (optax.adamw(optax.cosine_decay_schedule(3e-3, 60)), 4),
    "decay before the moments": (optax.chain(optax.add_decayed_weights(0.01), optax.adam(1e-3)), 4),
    "clipped": (optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.3, 0.9)), 2),
    "Muon": (optax.contrib.muon(3e-3), 2),
    "MultiSteps": (optax.MultiSteps(optax.adam(3e-3), 3), 6),
    "an extra argument": (optax.chain(optax.lion(3e-4), optax.contrib.reduce_on_plateau()), 2),
    "injected": (optax.inject_hyperparams(optax.adam)(1e-3), 4),
    "schedule-free": (optax.contrib.schedule_free_adamw(3e-3), 2),
    "no state": (optax.sgd(0.3), 0),
}


@pytest.mark.checked
@pytest.mark.slow
@pytest.mark.parametrize("in_bf16", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_follows_f32(name, in_bf16):
    optimizer, count = OPTIMIZERS[name]
    jit = (lambda step: precision_lower(step, Policy(matmul="all"))) if in_bf16 else jax.jit
    params, state = train(with_8bit_state(optimizer), jit, to_bf16(PARAMS) if in_bf16 else PARAMS)
    assert coded(state) == count
    assert float(loss(params, X)) == pytest.approx(float(loss(train(optimizer)[0], X)), rel=0.02)


@pytest.mark.checked
@pytest.mark.parametrize(
    "wrap", [lambda o: optax.MultiSteps(o, 2), lambda o: optax.apply_if_finite(o, 3)]
)
def test_it_goes_inside_other_wrappers(wrap):
    adam = optax.adam(3e-3)
    params, state = train(
        wrap(with_8bit_state(adam)), lambda f: precision_lower(f, Policy(matmul="all"))
    )
    assert coded(state) == 4
    assert float(loss(params, X)) == pytest.approx(float(loss(train(wrap(adam))[0], X)), rel=0.02)


def keeping(new_state):
    def update(updates, state, params):
        return updates, jax.tree.map(new_state, state, params, updates)

    return optax.GradientTransformation(optax.tree.zeros_like, update)


@pytest.mark.parametrize(
    "new_state",
    [
        lambda old, w, step: 0.99 * old + 0.01 * (w + step),
        lambda old, w, step: jnp.where(old.any(), old, w),
        lambda old, w, step: old + step @ (step.T @ step) if step.ndim > 1 else old,
    ],
    ids=["an average", "a late copy", "a product"],
)
def test_what_needs_its_bits_is_not_coded(new_state):
    optimizer = with_8bit_state(optax.chain(optax.adam(1e-3), keeping(new_state)))
    state = optimizer.init(PARAMS)
    assert coded(state.inner[0]) == 4 and coded(state.inner[1]) == 0


def test_it_takes_a_little_over_four_bytes_a_parameter():
    params = to_bf16({"table": jnp.ones((1001, 96)), "kernel": jnp.ones((3, 3, 64, 20))})
    held = jax.tree.leaves((params, with_8bit_state(optax.adamw(1e-3)).init(params)))
    assert sum(x.nbytes for x in held) / sum(x.size for x in params.values()) < 4.13


def test_the_matmuls_stay_narrow_and_the_report_has_nothing_to_say():
    optimizer, params = with_8bit_state(optax.adamw(1e-3)), to_bf16(PARAMS)
    step = precision_lower(step_with(optimizer), Policy(matmul="all"))
    report = step.report(params, optimizer.init(params), X)
    assert report.narrowed_share == 1 and len(report.state) == 3
    assert not [d for d in report.decisions if d.action == "warning" or "state" in d.path]
    assert not [d for d in report.decisions if "floor" in str(d.reason)]


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("spec", [P(), P("x"), P(None, "x")])
def test_it_is_sharded_like_its_weights_and_replicas_stay_equal(spec, kind):
    mesh = jax.make_mesh((2, 2), ("x", "copies"), (getattr(jax.sharding.AxisType, kind),) * 2)
    optimizer, g = with_8bit_state(optax.adam(1e-3)), PARAMS["in"]
    alone = jax.jit(optimizer.update)(g, optimizer.init(g))[1]
    with jax.set_mesh(mesh):
        g = jax.device_put(g, spec)
        state = optimizer.init(g)
        update = jax.jit(optimizer.update).lower(g, state).compile()
        new = update(g, state)[1]
    assert "all-gather" not in update.as_text()
    for before, leaf, want in zip(*map(jax.tree.leaves, (state, new, alone)), strict=True):
        assert not leaf.ndim or leaf.sharding.is_equivalent_to(g.sharding, 2)
        assert not leaf.ndim or before.sharding.is_equivalent_to(g.sharding, 2)
        assert all(
            np.array_equal(s.data, np.asarray(want)[s.index]) for s in leaf.addressable_shards
        )


def test_optaxs_own_helpers_work_on_its_state():
    optimizer = with_8bit_state(optax.adam(1e-3))
    state = train(optimizer, steps=2)[1]
    assert optax.tree.get(state, "count") == 2
    specs = optax.tree.map_params(
        optimizer, lambda _, spec: spec, state, dict.fromkeys(PARAMS, "x")
    )
    assert specs.inner[0].mu == dict.fromkeys(PARAMS, "x")


def test_a_run_resumes_from_orbax_with_the_same_bits(tmp_path):
    checkpoint = pytest.importorskip("orbax.checkpoint")
    optimizer = with_8bit_state(optax.adamw(1e-3))
    with checkpoint.StandardCheckpointer() as saver:
        saver.save(tmp_path / "state", train(optimizer, steps=5))
        saver.wait_until_finished()
        state = saver.restore(tmp_path / "state", (PARAMS, optimizer.init(PARAMS)))
    step = jax.jit(step_with(optimizer))
    for _ in range(5):
        state = step(*state, X)
    assert jax.tree.all(jax.tree.map(np.array_equal, state, train(optimizer, steps=10)))


def test_state_of_version_1_is_read():
    """The file has momentum after one step, by its paths, and the gradients that it came from."""
    optimizer, stored = with_8bit_state(optax.trace(0.5)), np.load(STORED)
    grads = {name: stored[name] for name in ("rows", "columns", "ragged", "small")}
    state = jax.tree.map_with_path(
        lambda path, like: jnp.asarray(stored[jax.tree_util.keystr(path)], like.dtype),
        optimizer.init(grads),
    )
    halves, _ = optimizer.update(optax.tree.zeros_like(grads), state)
    assert coded(state) == 3 and all(error(2 * halves[n], grads[n]) < 0.02 for n in grads)


def test_state_of_version_1_opens_where_its_leaves_would_now_stay_f32():
    slow, stored = with_8bit_state(optax.trace(jnp.float32(0.999) + jnp.zeros(()))), np.load(STORED)
    grads = {name: stored[name] for name in ("rows", "columns", "ragged", "small")}
    state = jax.tree.map_with_path(
        lambda path, like: jnp.asarray(stored[jax.tree_util.keystr(path)], like.dtype),
        slow.init(grads),
    )
    kept, state = slow.update(optax.tree.zeros_like(grads), state)
    assert coded(state) == 0 and all(error(kept[n], grads[n]) < 0.02 for n in grads)


def final(optimizer, gradient_at, steps):
    def step(carry, t):
        w, state = carry
        updates, state = optimizer.update(gradient_at(w, t), state, w)
        return (w + updates, state), None

    start = normal(64, 64)
    return jax.lax.scan(step, (start, optimizer.init(start)), jnp.arange(steps))[0][0]


def noisy(w, t):
    return w + jax.random.normal(jax.random.key(t), w.shape)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.rprop(1e-3),
        optax.adagrad(1e-2),
        optax.chain(optax.inject_hyperparams(optax.trace)(0.999), optax.scale(-1e-6)),
        optax.chain(optax.ema(jnp.exp(jnp.float32(-1e-3))), optax.scale(-1e-3)),
        optax.chain(
            optax.inject_hyperparams(optax.ema)(lambda t: 1 - 1 / (t + 2)), optax.sgd(1e-3)
        ),
    ],
    ids=["rprop", "adagrad", "injected momentum", "computed decay", "scheduled decay"],
)
def test_state_in_which_noise_would_pile_up_keeps_its_bits(optimizer):
    coded_end, end = (final(each, noisy, 1000) for each in (with_8bit_state(optimizer), optimizer))
    assert error(coded_end - normal(64, 64), end - normal(64, 64)) < 0.01


@pytest.mark.parametrize(
    "optimizer", [optax.adam(1e-3, eps=1e-15), optax.sgd(1e-2, 0.9), optax.nadam(1e-3, eps=1e-12)]
)
def test_a_row_that_gets_no_more_gradients_comes_to_rest(optimizer):
    def gradient(w, t):
        return (
            noisy(w, t)
            * ((t < 20) | (jnp.arange(64) % 4 > 0))[:, None]
            * (jnp.arange(64) != 5 - 99 * (t < 20))
        )

    early, late = (final(with_8bit_state(optimizer), gradient, steps) for steps in (500, 1500))
    assert np.array_equal(early[:, 5], late[:, 5]) and np.array_equal(early[::4], late[::4])


@pytest.mark.parametrize("optimizer", [optax.adam(1e-3), optax.lion(1e-3), optax.adabelief(1e-3)])
def test_init_holds_one_f32_leaf_at_a_time(optimizer, monkeypatch):
    def alive():
        return sum(x.nbytes for x in jax.live_arrays() if x.dtype == jnp.float32)

    params, seen, make = to_bf16(list(normal(8, 128, 128))), [], jax.core.eval_jaxpr
    monkeypatch.setattr(jax.core, "eval_jaxpr", lambda *a: (make(*a), seen.append(alive()))[0])
    before = alive()
    with_8bit_state(optimizer).init(params)
    assert 0 < max(seen) - before <= 2 * 4 * 128 * 128


def test_flax_and_equinox():
    nnx, eqx = map(pytest.importorskip, ("flax.nnx", "equinox"))
    optimizer = with_8bit_state(optax.adam(1e-2))
    model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    held = nnx.Optimizer(model, optimizer, wrt=nnx.Param)

    @nnx.jit
    def by_nnx(model, held):
        value, grads = nnx.value_and_grad(lambda m: jnp.square(m(X) - X).mean())(model)
        held.update(model, grads)
        return value

    @eqx.filter_jit
    def by_equinox(mlp, state):
        value, grads = eqx.filter_value_and_grad(lambda m: jnp.square(jax.vmap(m)(X) - X).mean())(
            mlp
        )
        updates, state = optimizer.update(grads, state, mlp)
        return eqx.apply_updates(mlp, updates), state, value

    mlp = eqx.nn.MLP(64, 64, 128, 1, key=jax.random.key(0))
    state = optimizer.init(eqx.filter(mlp, eqx.is_array))
    for _ in range(60):
        first, (mlp, state, second) = by_nnx(model, held), by_equinox(mlp, state)
    assert first < 0.2 and second < 0.2  # From over 1.
    assert (coded(nnx.state(held)), coded(state)) == (2, 4)


def test_mistakes_get_a_sentence():
    with pytest.raises(TypeError, match="expects an optax optimizer"):
        with_8bit_state(optax.adamw)
    adam = optax.adam(1e-3)
    with pytest.raises(TypeError, match="make the state with the init"):
        with_8bit_state(adam).update(PARAMS, adam.init(PARAMS))
    later = with_8bit_state(adam).init(PARAMS)._replace(scales={"v2": {}})
    with pytest.raises(ValueError, match="upgrade bf16lower"):
        with_8bit_state(adam).update(PARAMS, later)


def test_optax_is_not_imported_until_it_is_needed():
    program = "import sys; from bf16lower import *; assert 'optax' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("in_8_bits", [False, True])
@pytest.mark.parametrize("name", ["dog", "lbfgs"])
def test_a_step_that_measures_how_far_bf16_weights_have_moved_warns(name, in_8_bits):
    plain = optax.contrib.dog() if name == "dog" else optax.lbfgs(0.1, linesearch=None)
    optimizer, params = with_8bit_state(plain) if in_8_bits else plain, to_bf16(PARAMS)
    with pytest.warns(PrecisionWarning) as caught:
        precision_lower(step_with(optimizer))(params, optimizer.init(params), X)
    assert any("distance between bf16 arrays" in str(each.message) for each in caught)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_penalty_on_that_distance_does_not(dtype):
    optimizer = with_8bit_state(optax.chain(optax.clip_by_global_norm(1), optax.adam(1e-3)))

    def step(params, state, anchor):
        def penalized(params):
            moved = optax.tree.sub(params, anchor)
            return loss(params, X) + 0.1 * optax.tree.norm(moved, squared=True)

        updates, state = optimizer.update(jax.grad(penalized)(params), state, params)
        return (
            optax.apply_updates(params, updates),
            state,
            optax.tree.norm(optax.tree.sub(params, anchor)),
        )

    params = to_bf16(PARAMS)
    report = precision_lower(step).report(
        params, optimizer.init(params), optax.tree.cast(PARAMS, dtype)
    )
    assert not [each for each in report.decisions if each.action == "warning"]


@pytest.mark.parametrize(
    ("optimizer", "count"),
    [
        (optax.rmsprop(1e-3, centered=True), 0),
        (optax.rmsprop(1e-3, centered=True, eps_in_sqrt=False, momentum=0.9), 2),
        (optax.ema(0.999), 0),
        (optax.chain(optax.adam(1e-3), optax.ema(0.9999)), 4),
        (optax.ema(0.9), 2),
        (optax.adamax(1e-3), 4),
        (optax.adabelief(1e-3), 4),
        (optax.yogi(1e-3), 4),
    ],
)
def test_nor_is_what_cannot_bear_noise(optimizer, count):
    assert coded(with_8bit_state(optimizer).init(PARAMS)) == count


def test_float64_state_is_left_alone():
    with jax.enable_x64(True):
        assert not coded(with_8bit_state(optax.adam(1e-3)).init(jnp.ones((64, 64), "float64")))


def test_a_derivative_through_it_is_refused():
    optimizer = with_8bit_state(optax.sgd(0.1, 0.9))
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda p: loss(step_with(optimizer)(p, optimizer.init(p), X)[0], X))(PARAMS)


def test_rows_of_any_length_can_be_sharded():
    mesh, optimizer = jax.make_mesh((4,), ("x",)), with_8bit_state(optax.adam(1e-3))
    with jax.set_mesh(mesh):
        g = jax.device_put(normal(192, 100), P("x"))
        update = jax.jit(optimizer.update).lower(g, optimizer.init(g)).compile()
    assert "all-gather" not in update.as_text()


@pytest.mark.parametrize("jit", [jax.jit, precision_lower])
def test_strict_promotion_gives_the_same_state(jit):
    def updated():
        optimizer = with_8bit_state(optax.sgd(0.1, momentum=0.9))
        return jit(step_with(optimizer))(PARAMS, optimizer.init(PARAMS), X)

    with jax.numpy_dtype_promotion("strict"):
        strict = updated()
    jax.tree.map(np.testing.assert_array_equal, strict, updated())
