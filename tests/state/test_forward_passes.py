"""A model's forward pass in bf16 has no state, at any batch size."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import classifier
import demo
import flow
import gpt2
import gumbel_flipout
import segmenter
from benchmarks.models import assorted, convnets, transformer
from bf16lower import Policy, precision_lower, to_bf16
from support import normal, same_bits

KEY = jax.random.key(0)


def config(batch):
    return transformer.Config(layers=1, width=64, vocabulary=64, batch=batch, length=8)


def small_gpt2(batch):
    shapes = {"attn.c_attn": (32, 96), "attn.c_proj": (32, 32), "ln_1": (32,), "ln_2": (32,)}
    shapes |= {"mlp.c_fc": (32, 128), "mlp.c_proj": (128, 32)}
    shapes = {f"h.0.{name}": shape for name, shape in shapes.items()}
    shapes |= {"ln_f": (32,), "wte": (64, 32), "wpe": (16, 32)}
    weights = {f"{name}.weight": normal(*shape) for name, shape in shapes.items()}
    weights |= {f"{name}.bias": normal(shape[-1]) for name, shape in shapes.items()}
    return gpt2.GPT2(1, 2).logits, weights, transformer.tokens(config(batch))


def decoding(batch):
    sizes = config(batch)
    token = transformer.tokens(sizes)[:, 0]
    return assorted.decode, assorted.init_cache(sizes), transformer.init(sizes), token, jnp.int32(3)


def equinox_mlp(batch):
    arrays, rest = eqx.partition(eqx.nn.MLP(16, 16, 16, 1, key=KEY), eqx.is_array)
    return lambda arrays, x: jax.vmap(eqx.combine(arrays, rest))(x), arrays, normal(batch, 16)


def nnx_linear(batch):
    graph, state = nnx.split(nnx.Linear(16, 16, rngs=nnx.Rngs(0)))
    return lambda state, x: nnx.merge(graph, state)(x), state, normal(batch, 16)


def labels(batch):
    return jnp.zeros(batch, int)


MODELS = {
    "classifier": lambda n: (
        lambda variables, x: classifier.Classifier().apply(variables, x, False),
        classifier.init(0),
        normal(n, 8, 8),
    ),
    "demo": lambda n: (demo.loss_fn, demo.init(0), jnp.ones((n, demo.CONTEXT + 1), int)),
    "flow": lambda n: (flow.transform, flow.init(0)["params"], flow.base_noise(0, n)),
    "flipout": lambda n: (
        gumbel_flipout.predict,
        gumbel_flipout.init(0)["params"],
        normal(n, 8, 8),
        KEY,
    ),
    "segmenter": lambda n: (segmenter.segment, segmenter.init(0)["params"], normal(n, 4, 4, 4, 1)),
    "gpt2": small_gpt2,
    "transformer": lambda n: (
        transformer.logits,
        transformer.init(config(n)),
        transformer.tokens(config(n)),
    ),
    "llama": lambda n: (
        assorted.llama_loss,
        assorted.init_llama(config(n)),
        transformer.tokens(config(n)),
    ),
    "mlp": lambda n: (assorted.mlp_loss, assorted.init_mlp((16, 16, 16)), normal(n, 16), labels(n)),
    "resnet": lambda n: (
        convnets.resnet_loss,
        convnets.init_resnet((8,), 4),
        normal(n, 8, 8, 3),
        labels(n),
    ),
    "decoding": decoding,
    "linen": lambda n: (nn.Dense(16).apply, nn.Dense(16).init(KEY, normal(1, 16)), normal(n, 16)),
    "nnx": nnx_linear,
    "equinox": equinox_mlp,
}


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_it_gives_the_same_bits_twice_and_needs_no_key(name, batch):
    forward, *args = MODELS[name](batch)
    args = to_bf16(args)
    lowered = precision_lower(forward, Policy(check="off"))
    assert lowered.report(*args).state == ()
    assert all(jax.tree.leaves(jax.tree.map(same_bits, lowered(*args), lowered(*args))))
    jax.jit(lowered).lower(*args)
