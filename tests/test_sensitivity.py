"""One analysis decides what may be rounded: as an operand, in memory, on the wire, in 16 bits."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from bf16lower import Policy, precision_lower
from bf16lower_passes.sensitivity import rules
from support import ALL, BF16, error, normal

F32 = jnp.float32


def exact(array):
    return array.astype(BF16).astype(F32)


def on_four_devices(fun, in_specs, out_specs):
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(fun, mesh=mesh, in_specs=in_specs, out_specs=out_specs)


X, ONES = exact(jnp.abs(normal(256, 256))), jnp.ones((256, 256))
Y = X @ ONES + 0.01 * normal(256, 256, seed=1)  # Near 200, where bf16's steps are 1.


@pytest.mark.parametrize(
    "residual",
    [
        lambda p, y: p + (-y),
        lambda p, y: -1 * y + p,
        lambda p, y: -(y - p),
        lambda p, y: p + (0 - y.T).T,
        lambda p, y: p + (jnp.zeros_like(y) * y - y),
    ],
)
def test_a_residual_keeps_its_bits_however_it_is_spelled(residual):
    gradient = jax.grad(lambda w, x, y: jnp.square(residual(x @ w, y)).mean())
    assert error(precision_lower(gradient, ALL)(ONES, X, Y), gradient(ONES, X, Y)) < 0.01


def test_a_residual_keeps_its_bits_on_the_wire():
    residual = on_four_devices(
        lambda x, w, y: lax.psum(x @ w, "d") - y, (P(None, "d"), P("d"), P()), P()
    )
    assert error(precision_lower(residual, ALL)(X, ONES, Y), X @ ONES - Y) < 0.01


def test_a_residual_keeps_its_bits_in_a_16_bit_program():
    x, w = X.astype(BF16), ONES.astype(BF16)
    strict = {"xla_allow_excess_precision": False}
    lowered = precision_lower(lambda x, w, y: x @ w - y, compiler_options=strict)
    assert error(lowered(x, w, Y.astype(BF16)), X @ ONES - exact(Y)) < 0.01


@pytest.mark.parametrize(
    "other",
    [
        lambda x, w, v, h: jnp.einsum("nd,kd->nk", x, v),
        lambda x, w, v, h: jax.grad(lambda w: jnp.tanh(x @ w).sum())(w),
        lambda x, w, v, h: jnp.einsum("ni,nj->ij", h, h),
    ],
)
def test_another_result_does_not_make_inference_a_gradient(other):
    def both(x, w, v):
        hidden = jax.nn.standardize(x @ w, algorithm="stable")
        return hidden @ v, other(x, w, v, hidden)

    args = X, exact(1 + 0.05 * normal(256, 256, seed=1)), exact(normal(256, 256, seed=2))
    assert error(precision_lower(both, ALL)(*args)[0], both(*args)[0]) < 0.01


@pytest.mark.parametrize(
    "send",
    [
        lambda packed: lax.all_to_all(packed, "d", 0, 0, tiled=True),
        lambda packed: lax.all_gather(packed, "d", tiled=True),
        lambda packed: lax.ppermute(packed.T, "d", [(0, 1), (1, 2), (2, 3), (3, 0)]).T,
    ],
)
def test_integers_in_a_float_buffer_arrive_whole(send):
    def dispatch(x, ids, w):
        got = send(jnp.concatenate([x, lax.bitcast_convert_type(ids, F32)[:, None]], 1))
        return got[:, :-1] @ w, lax.bitcast_convert_type(got[:, -1], jnp.int32)

    sharded = on_four_devices(dispatch, (P("d"), P("d"), P()), P("d"))
    args = normal(1024, 128), jnp.arange(1024), normal(128, 128, seed=1)
    assert np.array_equal(precision_lower(sharded, ALL)(*args)[1], jax.jit(sharded)(*args)[1])


def test_random_draws_are_still_narrowed():
    def project(key, w):
        return jax.random.uniform(key, (256, 256)) @ w

    assert precision_lower(project, ALL).report(jax.random.key(0), X).narrowed_share == 1


NEW_RULE = """
from bf16lower_passes.sensitivity.rule import Need, Rule

def roots(facts):
    return [node for node in facts.program.in_order() if node.name == "cbrt"]

RULES = [Rule("root", "goes to a cube root", Need.EXACT_INPUTS, roots)]
"""


def test_a_rule_in_one_new_file_holds_wherever_values_are_rounded(tmp_path, monkeypatch, request):
    (tmp_path / "root.py").write_text(NEW_RULE)
    monkeypatch.setattr(rules, "__path__", [*rules.__path__, str(tmp_path)])
    rules.all_rules.cache_clear()
    request.addfinalizer(rules.all_rules.cache_clear)
    request.addfinalizer(lambda: sys.modules.pop(f"{rules.__name__}.root", None))

    def stages(fun, *args):
        report = precision_lower(fun, ALL).report(*args)
        return {decision.stage for decision in report.decisions if decision.code == "root"}

    hidden = jax.grad(lambda w, x: jnp.cbrt(jnp.tanh(x @ w)).sum())
    summed = on_four_devices(lambda x: jnp.cbrt(lax.psum(x, "d")), P("d"), P())
    assert stages(lambda x, w: jnp.cbrt(x @ w), X, X) == {"bf16-autocast"}
    assert stages(hidden, X, X) == {"bf16-store-activations"}
    assert stages(summed, X) == {"bf16-collectives"}
    assert stages(lambda x: jnp.cbrt(x * x + x), X.astype(BF16)) == {"bf16-upcast-softmax-xent"}


def test_the_users_state_decides_which_gradients_are_steps():
    gradient = jax.grad(lambda w, x: jnp.square(x @ w).mean())

    def stored(**options):
        step = precision_lower(lambda w, x: w - 1e-3 * gradient(w, x), ALL, target="gpu", **options)
        return [d.id for d in step.report(X, X).decisions if d.code == "stored-result"]

    assert stored() == ["matmul#0", "matmul#1"]
    assert stored(state=()) == ["matmul#0"]


def test_memory_false_stores_rebuilds_and_tiles_nothing():
    def loss(w, head, x):
        return jax.nn.logsumexp(jnp.tanh(jnp.tanh(x @ w) @ w) @ head, axis=1).sum()

    shapes = [jax.ShapeDtypeStruct(s, F32) for s in ((64, 64), (64, 8192), (2048, 64))]

    def codes(**fields):
        lowered = precision_lower(jax.grad(loss), Policy(matmul="all", **fields), target="cpu")
        return {decision.code for decision in lowered.report(*shapes).decisions}

    saving = {"stored-result", "rematerialized", "logits-tiled"}
    assert saving <= codes() and "" not in codes()
    assert not saving & codes(memory=False) and "narrowed" in codes(memory=False)
    assert saving - codes(upcast=False) == {"logits-tiled"}
