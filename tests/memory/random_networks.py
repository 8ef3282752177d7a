"""Seeded networks that mix whatever recomputation could get wrong."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

BATCH, LENGTH, WIDTH = 8, 64, 16
EFFECTS = []


def _note(x):
    EFFECTS.append(1)
    return np.float32(1)


def norm(x):
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-3)


def dense(w, key, x):
    return x + jnp.tanh(norm(x) @ w[0]) @ w[1]


def wide(w, key, x):
    up = jnp.concatenate([w[0], w[1], w[2], -w[0].T], 1)
    return x + jax.nn.gelu(norm(x) @ up) @ up.T / 4


def dropout(w, key, x):
    return jnp.where(jax.random.bernoulli(key, 0.8, x.shape), dense(w, key, x) / 0.8, 0)


def attention(w, key, x):
    scores = jnp.einsum("bqd,bkd->bqk", norm(x) @ w[0], norm(x) @ w[1]) / 4
    weights = jax.nn.softmax(jnp.where(jnp.tri(LENGTH, dtype=bool), scores, -1e30))
    return x + (weights * jax.random.bernoulli(key, 0.9, weights.shape)) @ (x @ w[2])


def convolution(w, key, x):
    return x + lax.conv_general_dilated(
        jnp.tanh(x), w / 2, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
    )


def skip(w, key, x):
    inner = dense(w, key, x.reshape(BATCH, -1, 2, WIDTH).mean(2))
    return jnp.tanh(x @ w[2]) + jnp.repeat(dense(w[::-1], key, inner), 2, 1)


def scanned(w, key, x):
    def layer(x, given):
        return dropout([given[0], w[1]], given[1], x), x.mean()

    x, means = lax.scan(layer, x, (w, jax.random.split(key, 3)))
    return x + means.sum()


def recurrent(w, key, x, reverse=False, steps=LENGTH):
    def cell(carry, x):
        state, key = carry
        key, own = jax.random.split(key)
        gate = jax.nn.sigmoid(x @ w[0] + state @ w[1]) * jax.random.uniform(own, x.shape)
        state = gate * state + (1 - gate) * jnp.tanh(x @ w[2])
        return (state, key), state

    _, states = lax.scan(cell, (x[:, 0], key), x.swapaxes(0, 1)[:steps], reverse=reverse)
    return x.at[:, :steps].add(states.swapaxes(0, 1))


def backwards(w, key, x):
    return recurrent(w, key, x, reverse=True, steps=LENGTH - 3)


def nested(w, key, x):
    return lax.scan(lambda x, key: (scanned(w, key, x) / 2, None), x, jax.random.split(key))[0]


def branch(w, key, x):
    return lax.cond(jax.random.bernoulli(key), dense, wide, w, key, x)


def checkpointed(w, key, x):
    return jax.checkpoint(dropout)(w, key, x)


def effect(w, key, x):
    one = io_callback(_note, jax.ShapeDtypeStruct((), "float32"), lax.stop_gradient(x))
    return dense(w, key, x * one)


def callback(w, key, x):
    def gate(x):
        return np.tanh(x) * _note(x)

    return dense(w, key, x * jax.pure_callback(gate, jax.typeof(x), lax.stop_gradient(x)))


def effect_in_a_loop(w, key, x):
    def layer(x, weight):
        jax.debug.callback(_note, x[0, 0], ordered=True)
        return dense([weight, w[0]], key, x), None

    return lax.scan(layer, x, w)[0]


def routed(w, key, x):
    _, chosen = lax.top_k(x @ w[2], WIDTH // 2)
    return dense(w, key, x) * jax.nn.one_hot(chosen, WIDTH).sum(-2)


LAYERS = [dense, wide, dropout, attention, convolution, skip, scanned, recurrent, backwards]
LAYERS += [nested, branch, checkpointed, effect, callback, effect_in_a_loop, routed]


def whole(loss):
    return jax.value_and_grad(loss)


def accumulated(loss):
    def step(params, key, x):
        def add(total, given):
            return jax.tree.map(jnp.add, total, jax.grad(loss)(params, *given)), None

        batches = jax.random.split(key), jnp.stack([x, -x])
        return lax.scan(add, jax.tree.map(jnp.zeros_like, params), batches)[0]

    return step


def one_after_another(loss):
    def step(params, key, x):
        moved = jax.tree.map(lambda w, g: w - g / 100, params, jax.grad(loss)(params, key, x))
        return jax.grad(loss)(moved, key, x[::-1])

    return step


def random_step(seed, depth=4):
    """Consecutive seeds go through all the kinds of layer, and of step."""
    rng = np.random.default_rng(seed)
    shuffled = np.random.default_rng(seed * depth // len(LAYERS)).permutation(LAYERS)
    layers = list(itertools.islice(shuffled, seed * depth % len(LAYERS), None))[:depth]

    def loss(params, key, x):
        for number, (layer, w) in enumerate(zip(layers, params, strict=True)):
            x = layer(w, jax.random.fold_in(key, number), x)
        return jnp.square(norm(x) - 1).mean()

    params = [rng.standard_normal((3, WIDTH, WIDTH), np.float32) / 4 for _ in layers]
    x = rng.standard_normal((BATCH, LENGTH, WIDTH), np.float32)
    step = (whole, accumulated, one_after_another)[seed % 3](loss)
    return step, (params, jax.random.key(seed), x)
