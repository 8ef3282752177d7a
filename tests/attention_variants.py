"""Ways to write attention. Each takes queries, keys and values of [batch, length, heads, size]."""

import jax
import jax.numpy as jnp
import numpy as np


def scores_of(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1]).item()


def mix(weights, v):
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v)


def distance(q, k):
    return jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])


def masked(q, k, v, mask, fill=-jnp.inf):
    return mix(jax.nn.softmax(jnp.where(mask, scores_of(q, k), fill)), v)


def plain(q, k, v):
    return mix(jax.nn.softmax(scores_of(q, k)), v)


def causal(q, k, v):
    return masked(q, k, v, jnp.tril(jnp.ones((q.shape[1], k.shape[1]), bool)))


def library(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def grouped(q, k, v):
    return library(q, k[:, :, :2], v[:, :, :2])


def windowed(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, local_window_size=(9, 0))


def padded(q, k, v):
    lengths = jnp.argmax(q[:, :, 0, 0], 1) // 2 + 5
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, key_value_seq_lengths=lengths)


def padded_on_the_left(q, k, v):
    """The first rows are masked whole, so they average over every key, the later ones too."""
    is_token = jnp.arange(k.shape[1]) >= 11 + jnp.argmax(q[:, :4, 0, 0], 1)[:, None]
    return masked(q, k, v, (distance(q, k) >= 0) & is_token[:, None, None], -1e30)


def packed(q, k, v):
    segments = jnp.cumsum(q[:, :, 0, 0] > 1, 1)
    is_same = segments[:, None, :, None] == segments[:, None, None]
    return masked(q, k, v, is_same & (distance(q, k) >= 0), jnp.finfo(q.dtype).min)


def added_mask(q, k, v):
    table = jnp.triu(jnp.full((q.shape[1] + 8,) * 2, -1e9), 1)
    return mix(jax.nn.softmax(scores_of(q, k) + table[: q.shape[1], : k.shape[1]]), v)


def alibi(q, k, v):
    slopes = 2.0 ** -jnp.arange(1.0, q.shape[2] + 1)
    biased = scores_of(q, k) - slopes[:, None, None] * distance(q, k)
    return mix(jax.nn.softmax(biased, where=distance(q, k) >= 0), v)


def learned_bias(q, k, v):
    bias = v[0, :, :, 0].T[:, jnp.abs(distance(q, k))]
    return mix(jax.nn.softmax(jnp.where(distance(q, k) >= 0, scores_of(q, k) + bias, -1e9)), v)


def capped(q, k, v):
    scores = 3 * jnp.tanh(scores_of(q, k) / 3)
    return mix(jax.nn.softmax(jnp.where(distance(q, k) >= 0, scores, -1e4)), v)


def dropout(q, k, v):
    weights = jax.nn.softmax(jnp.where(distance(q, k) >= 0, scores_of(q, k), -jnp.inf))
    key = jax.random.key(jnp.argmax(jnp.abs(v[0, :, 0, 0]) > 9))
    return mix(jnp.where(jax.random.bernoulli(key, 0.8, weights.shape), weights / 0.8, 0), v)


def cross(q, k, v):
    return plain(q, k[:, :40], v[:, :40])


def divided_last(q, k, v):
    scores = jnp.where(distance(q, k) >= 0, scores_of(q, k), -jnp.inf)
    terms = jnp.exp(scores - scores.max(-1, keepdims=True))
    return mix(terms, v) / terms.sum(-1).swapaxes(1, 2)[..., None]


def with_a_sink(q, k, v):
    scores = scores_of(q, k)
    scores = jnp.concatenate([scores, jnp.zeros_like(scores[..., :1])], -1)
    return mix(jax.nn.softmax(scores)[..., :-1], v)


def over_the_queries(q, k, v):
    return mix(jax.nn.softmax(jnp.where(distance(q, k) >= 0, scores_of(q, k), -1e9), -2), v)


def unrolled(attend):
    return lambda q, k, v: attend(q + attend(q, k, v), k, v)


def scanned(attend):
    def layers(q, k, v):
        def layer(x, scale):
            return x + attend(x, scale * k + x / 4, v), None

        return jax.lax.scan(layer, q, jnp.array([1, 0.5], q.dtype))[0]

    return layers


def with_gradient(attend):
    def both(q, k, v):
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, *pull_back(jnp.tanh(out) + 0.5)

    return both
