"""The report, the warnings, `tune` and the launcher point at the user's line and at the layer."""

import inspect
import os
import re
from collections import Counter

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from bf16lower import Policy, PrecisionWarning, compare, everywhere, precision_lower, tune
from bf16lower._launcher.summary import summary_lines
from bf16lower._lowering import records
from bf16lower_passes.targets import detect_target
from support import ALL, BF16, decisions, normal

pytestmark = pytest.mark.checked
X = normal(64, 64)


def line_of(function, text):
    lines, start = inspect.getsourcelines(function)
    return start + next(n for n, line in enumerate(lines) if text in line)


def narrowed(fun, *args, policy=ALL):
    return decisions(precision_lower(fun, policy).report(*args), "narrowed")


class Heads(nnx.Module):
    def __init__(self):
        self.first = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
        self.heads = nnx.List([nnx.Linear(64, 64, rngs=nnx.Rngs(0)) for _ in range(2)])

    def __call__(self, x):
        hidden = jnp.tanh(self.first(x))
        return jnp.prod(jnp.stack([head(hidden) for head in self.heads]), 0)


def test_an_nnx_layer_and_its_gradients_are_named_by_its_weights():
    def step(model, batch):
        return nnx.grad(lambda model: model(batch["image"]).sum())(model)

    found = narrowed(step, nnx.eval_shape(Heads), {"image": X})
    first, heads = (line_of(Heads, text) for text in ("self.first(x)", "head(hidden)"))
    assert Counter((each.source.line, each.weight) for each in found) == {
        (first, "model['first']['kernel']"): 2,
        (heads, "model['heads'][0]['kernel']"): 3,
        (heads, "model['heads'][1]['kernel']"): 3,
    }


@pytest.mark.parametrize("dtype", [jnp.float32, BF16])
def test_nnx_jit_keeps_its_layers_names_in_an_unedited_program(dtype, monkeypatch):
    model, heard = Heads(), []
    nnx.update(model, jax.tree.map(lambda leaf: leaf.astype(dtype), nnx.state(model)))
    monkeypatch.setattr(records, "listeners", [lambda record: heard.append(record.report)])
    with everywhere(Policy(matmul="all", check="off")):
        nnx.jit(lambda x, model, again: model(x) + again.first(x))(X, model, model)
    assert [each.weight for each in decisions(heard[-1], "narrowed")] == [
        f"model{layer}['kernel']"
        for layer in ("['first']", "['heads'][0]", "['heads'][1]", "['first']")
    ]


def test_equinox_layers_fold_by_their_numbers():
    model = eqx.filter_eval_shape(eqx.nn.MLP, 64, 64, 64, 2, key=jax.random.key(0))
    report = precision_lower(lambda model, x: jax.vmap(model)(x), ALL).report(model, X)
    assert re.search(r"places.py:\d+  \S+ model.layers\[\{0..2\}\].weight\n", str(report))
    assert "model.layers[{0..2}].weight" in report.to_html()


def test_stacked_weights_are_named_and_flattened_ones_are_not():
    def loss(params, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["stack"])[0].sum()

    stack = {"stack": jnp.stack([X, X])}
    assert [each.weight for each in narrowed(jax.grad(loss), stack, X)] == ["params['stack']"] * 3
    (flat,) = narrowed(lambda state, x: x @ state["leaves"][0], {"leaves": [X]}, X)
    assert flat.weight == ""


def test_a_linen_layer_is_named_once_and_keep_takes_that_name():
    model = nn.Sequential([nn.Dense(64), nn.Dense(64)])
    params = jax.eval_shape(model.init, jax.random.key(0), X)
    (one,) = narrowed(model.apply, params, X, policy=Policy(matmul="all", keep=("layers_0",)))
    assert (one.scope, one.weight, one.library_source) == ("Sequential/layers_1", "", None)


def test_keras_layers_are_at_the_users_lines():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    class Block(keras.layers.Layer):
        def build(self, shape):
            self.inner = keras.layers.Dense(64, name="inner", kernel_initializer="ones")
            self.inner.build(shape)

        def call(self, x):
            return self.inner(x)

    head = keras.layers.Dense(64, name="head", kernel_initializer="ones")
    model = keras.Sequential([keras.Input((64,)), Block(name="block"), head], name="net")
    inner, last = narrowed(lambda x: model(x), X)
    assert (inner.scope, last.scope) == ("net/block/inner", "net/head")
    assert inner.source.file == last.source.file == __file__
    assert inner.source.line == line_of(Block.call, "self.inner(x)")
    assert inner.library_source is None


ZOO = """\
def dense(w, x):
    return x @ w
def model(w, x):
    with jax.named_scope("body"):
        x = jnp.tanh(dense(w, x))
    with jax.named_scope("head"):
        return dense(w, x + 300)
def smooth(x):
    with jax.named_scope("fine"):
        x = jnp.tanh(x)
    with jax.named_scope("coarse"):
        return jnp.tanh((x + 100) * 1.25 - 125)
def decay(w):
    with jax.named_scope("update"):
        return w.astype("f4") + 1e-3
"""
zoo = {"jax": jax, "jnp": jnp}
exec(compile(ZOO, "/venv/site-packages/zoo/modeling.py", "exec"), zoo)
CENTRED = (X - X.mean(0)) / 8
IN_HEAD = r"places.py:\d+ in head \(modeling.py:2\)"


def test_an_installed_model_shows_its_own_line_too():
    report = precision_lower(lambda w, x: zoo["model"](w, x), ALL).report(CENTRED, X)
    assert re.search(r"places.py:\d+  body \(modeling.py:2\)\n", str(report))
    assert "site-packages" not in report.to_text(full=True)


def test_the_check_and_tune_name_the_layer(capsys):
    def run(w, x):
        return zoo["model"](w, x)

    with pytest.warns(PrecisionWarning, match=rf"in the matmul at \S*{IN_HEAD}\. "):
        precision_lower(run, ALL)(CENTRED, X)
    tune(run, CENTRED, X, tolerance=0.02, policy=ALL)
    assert re.search(rf"tune keeps matmul#1  \S*{IN_HEAD}\n", capsys.readouterr().err)


def test_16_bit_arithmetic_is_blamed_on_its_layer():
    options = {"xla_allow_excess_precision": False}
    with pytest.warns(PrecisionWarning, match=r"arithmetic at \S+ in coarse \(modeling.py:12\)"):
        precision_lower(lambda x: zoo["smooth"](x), compiler_options=options)(X.astype(BF16))


def test_the_reports_warnings_and_the_launcher_name_the_layer():
    step, place = precision_lower(lambda w: zoo["decay"](w)), r"in update \(modeling.py:15\)"
    with pytest.warns(PrecisionWarning, match=place):
        step(X.astype(BF16))
    assert re.search(place, "\n".join(summary_lines([step.report(X.astype(BF16))])))


def test_a_matmul_is_listed_once_on_a_cpu():
    report = precision_lower(lambda w, x: jnp.tanh(x @ w) @ w, ALL, target="cpu").report(X, X)
    assert len(decisions(report, "rewritten")) == 2
    for text in (str(report), report.to_text(full=True), report.to_html()):
        assert "rewritten " not in text and "emulates 16 bits for 2 ops" in text


def test_compare_says_when_16_bits_are_emulated():
    forced = compare(jnp.matmul, X, X, policy=ALL)
    assert forced.is_emulated == ("emulates" in str(forced)) == (detect_target("cpu") == "cpu")
    assert not compare(jnp.matmul, X, X, policy="float32").is_emulated
