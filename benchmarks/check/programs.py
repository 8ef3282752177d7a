"""Ordinary training jobs of many kinds, each small enough to reach a low loss in 300 steps."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from benchmarks.models import transformer
from benchmarks.models.transformer import Params

Rng = np.random.Generator
ADAMW = optax.adamw(3e-3)
xent = optax.softmax_cross_entropy_with_integer_labels


@dataclass(frozen=True)
class Job:
    """`loss` and `predict` take the parameters and a batch."""

    params: Params
    batch: Callable[[Rng], Any]
    loss: Callable[..., Any]
    predict: Callable[..., Any]
    optimizer: optax.GradientTransformation = ADAMW
    returns_gradients: bool = False  # The optimizer is outside the decorated function.


def linear(rng: Rng, *shape: int, scale: float = 1) -> Params:
    weights = scale * rng.standard_normal(shape, np.float32) / np.prod(shape[:-1]) ** 0.5
    return {"w": jnp.asarray(weights, jnp.float32), "b": jnp.zeros(shape[-1])}


def stack(rng: Rng, *widths: int) -> Params:
    return [linear(rng, *pair) for pair in itertools.pairwise(widths)]


def dense(layer: Params, x: jax.Array) -> jax.Array:
    return x.astype(layer["w"].dtype) @ layer["w"] + layer["b"]


def mlp(layers: Params, x: jax.Array, activation: Any = jax.nn.relu) -> jax.Array:
    for layer in layers[:-1]:
        x = activation(dense(layer, x))
    return dense(layers[-1], x)


def normal(rng: Rng, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


@functools.cache
def _digits() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return (images / 16).astype(np.float32), labels.astype(np.int32)


def digits(rng: Rng, size: int = 128) -> tuple[np.ndarray, np.ndarray]:
    rows = rng.integers(len(_digits()[1]), size=size)
    return _digits()[0][rows], _digits()[1][rows]


@functools.cache
def _manual() -> np.ndarray:
    return np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)


def windows(rng: Rng, text: np.ndarray, rows: int, length: int) -> np.ndarray:
    return text[rng.integers(len(text) - length, size=(rows, 1)) + np.arange(length + 1)]


def language_model(rng: Rng, optimizer: Any = ADAMW) -> Job:
    def predict(params: Params, batch: jax.Array) -> Any:
        logits = transformer.logits(params, batch[:, :-1])
        return logits, jax.nn.log_softmax(logits), xent(logits, batch[:, 1:])

    params = transformer.init(transformer.Config(2, 128, 256))
    return Job(params, lambda r: windows(r, _manual(), 8, 64), transformer.loss, predict, optimizer)


def memorized_text(rng: Rng) -> Job:
    batch = windows(rng, _manual(), 8, 64)
    return dataclasses.replace(language_model(rng), batch=lambda _: batch)


def muon(rng: Rng) -> Job:
    return language_model(rng, optax.contrib.muon(1e-2))


def recurrent(rng: Rng) -> Job:
    def logits(params: Params, batch: jax.Array) -> jax.Array:
        def cell(state: Any, x: jax.Array) -> Any:
            gates = dense(params["cell"], jnp.concatenate([state[0], x], -1))
            i, f, o, g = jnp.split(gates, 4, -1)
            memory = jax.nn.sigmoid(f + 1) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            hidden = jax.nn.sigmoid(o) * jnp.tanh(memory)
            return (hidden, memory), hidden

        inputs = params["table"][batch.T[:-1]]
        return dense(params["head"], lax.scan(cell, (0 * inputs[0], 0 * inputs[0]), inputs)[1])

    params = {"cell": linear(rng, 192, 384), "head": linear(rng, 96, 256)}
    params["table"] = jnp.asarray(normal(rng, 256, 96))
    return Job(
        params,
        lambda rng: windows(rng, _manual(), 16, 32),
        lambda params, batch: xent(logits(params, batch), batch.T[1:]).mean(),
        logits,
        optax.chain(optax.clip_by_global_norm(1), optax.adam(1e-2)),
    )


def _classifier(params: Params, logits: Callable[..., Any], size: int, optimizer: Any) -> Job:
    def predict(params: Params, batch: Any) -> Any:
        scores = logits(params, batch[0])
        return scores, jax.nn.softmax(scores), (scores.argmax(1) == batch[1]).mean()

    def loss(params: Params, batch: Any) -> jax.Array:
        return xent(logits(params, batch[0]), batch[1]).mean()

    return Job(params, functools.partial(digits, size=size), loss, predict, optimizer)


def convnet(rng: Rng, depth: int = 4) -> Job:
    def logits(params: Params, images: jax.Array) -> jax.Array:
        x = images.reshape(-1, 8, 8, 1).astype(params["head"]["w"].dtype)
        for layer in params["layers"]:  # The norm makes each bias's gradient truly zero.
            layout = "NHWC", "HWIO", "NHWC"
            x = lax.conv_general_dilated(x, layer["w"], (1, 1), "SAME", dimension_numbers=layout)
            x = jax.nn.standardize(x + layer["b"], (0, 1, 2))
            x = jax.nn.relu(x * layer["scale"] + layer["shift"])
        return dense(params["head"], x.mean((1, 2)))

    norm = {"scale": np.ones(32, np.float32), "shift": np.zeros(32, np.float32)}
    layers = [linear(rng, 3, 3, 32 if n else 1, 32) | norm for n in range(depth)]
    params = {"layers": layers, "head": linear(rng, 32, 10)}
    return _classifier(params, logits, 32, optax.sgd(0.05, momentum=0.9))


def deep_convnet(rng: Rng) -> Job:
    return dataclasses.replace(convnet(rng, 12), optimizer=optax.adam(3e-3), returns_gradients=True)


def vision_transformer(rng: Rng) -> Job:
    def logits(params: Params, images: jax.Array) -> jax.Array:
        x = dense(params["patch"], images.reshape(-1, 8, 8)) + params["places"]
        for block in params["blocks"]:  # The keys' bias has no gradient.
            h = jax.nn.standardize(x)
            q, k, v = (dense(block[name], h).reshape(-1, 8, 4, 16) for name in "qkv")
            x += dense(block["o"], jax.nn.dot_product_attention(q, k, v).reshape(x.shape))
            x += mlp(block["mlp"], jax.nn.standardize(x), jax.nn.gelu)
        return dense(params["head"], jax.nn.standardize(x).mean(1))

    def block() -> Params:
        attention = {name: linear(rng, 64, 64, scale=0.16) for name in "qkvo"}
        return attention | {"mlp": stack(rng, 64, 128, 64)}

    params = {"patch": linear(rng, 8, 64), "head": linear(rng, 64, 10, scale=0.16)}
    params |= {"places": 0.02 * normal(rng, 8, 64), "blocks": [block() for _ in range(4)]}
    return _classifier(params, logits, 64, optax.adamw(optax.linear_schedule(0, 2e-3, 30)))


def untrained_classifier(rng: Rng) -> Job:
    """Its probabilities stay near a tenth."""

    def predict(params: Params, batch: Any) -> Any:
        logits = mlp(params, batch[0]).astype(jnp.bfloat16)
        return jax.nn.softmax(logits), jax.nn.sigmoid(logits), xent(logits, batch[1])

    params = [*stack(rng, 64, 128, 128), linear(rng, 128, 10, scale=0.02)]
    return dataclasses.replace(_classifier(params, mlp, 128, optax.sgd(1e-3)), predict=predict)


def mixture_of_experts(rng: Rng) -> Job:
    def logits(params: Params, images: jax.Array) -> jax.Array:
        x = jax.nn.relu(dense(params["in"], images))
        for block in params["blocks"]:
            scores, chosen = lax.top_k(dense(block["router"], x), 2)
            gates = (
                jax.nn.one_hot(chosen, 8, dtype=x.dtype) * jax.nn.softmax(scores)[..., None]
            ).sum(1)
            hidden = jax.nn.gelu(jnp.einsum("nd,edh->neh", x, block["up"]))
            x += jnp.einsum("neh,ehd->nd", hidden * gates[..., None], block["down"])
        return dense(params["head"], x)

    def block() -> Params:
        up, down = (normal(rng, 8, 64, 64) / 8 for _ in range(2))
        return {"router": linear(rng, 64, 8), "up": up, "down": down}

    params = {"in": linear(rng, 64, 64), "blocks": [block(), block()], "head": linear(rng, 64, 10)}
    return _classifier(params, logits, 128, ADAMW)


def vae(rng: Rng) -> Job:
    def predict(params: Params, batch: Any) -> Any:
        mean, log_variance = jnp.split(mlp(params[0], batch[0]), 2, -1)
        logits = mlp(params[1], mean + jnp.exp(log_variance / 2) * batch[1])
        kl = (mean**2 + jnp.exp(log_variance) - log_variance - 1).sum(1) / 2
        errors = optax.sigmoid_binary_cross_entropy(logits, batch[0]).sum(1)
        return errors + 0.1 * kl, jax.nn.sigmoid(logits), mean, log_variance

    return Job(
        [stack(rng, 64, 256, 32), stack(rng, 16, 256, 64)],
        lambda rng: (digits(rng)[0], normal(rng, 128, 16)),
        lambda params, batch: predict(params, batch)[0].mean(),
        predict,
    )


def diffusion(rng: Rng) -> Job:
    def noise_in(params: Params, x: jax.Array, time: jax.Array) -> jax.Array:
        phases = time * 2 ** jnp.arange(8.0)
        inputs = jnp.concatenate([x, jnp.sin(phases), jnp.cos(phases)], 1)
        return mlp(params, inputs, jax.nn.silu)

    def loss(params: Params, batch: Any) -> jax.Array:
        images, noise, time = batch
        noisy = jnp.cos(1.5 * time) * images + jnp.sin(1.5 * time) * noise
        return jnp.square(noise_in(params, noisy, time) - noise).mean()

    def denoise(params: Params, batch: Any) -> jax.Array:
        return batch[1] - 0.02 * noise_in(params, *batch[1:])

    def batch(rng: Rng) -> Any:
        return digits(rng)[0], normal(rng, 128, 64), rng.random((128, 1), np.float32)

    return Job(stack(rng, 80, 256, 256, 64), batch, loss, denoise)


def policy_gradients(rng: Rng) -> Job:
    """A bandit that pays for naming a digit, with a learned baseline."""

    def predict(params: Params, batch: Any) -> Any:
        policy, critic = (mlp(each, batch[0], jnp.tanh) for each in params)
        return jax.nn.log_softmax(policy), critic[:, 0]

    def loss(params: Params, batch: Any) -> jax.Array:
        logs, values = predict(params, batch)
        actions = (logs + jax.random.gumbel(jax.random.key(batch[2]), logs.shape)).argmax(1)
        advantages = (actions == batch[1]) - values
        taken = jnp.take_along_axis(logs, actions[:, None], 1)[:, 0]
        entropy = -(jnp.exp(logs) * logs).sum(1)
        return (advantages**2 - lax.stop_gradient(advantages) * taken - 0.01 * entropy).mean()

    actor = [*stack(rng, 64, 128, 128), linear(rng, 128, 10, scale=0.01)]
    return Job(
        [actor, stack(rng, 64, 128, 128, 1)],
        lambda rng: (*digits(rng, 256), np.int32(rng.integers(2**31))),
        loss,
        predict,
        optax.chain(optax.clip_by_global_norm(0.5), optax.adam(1e-3)),
    )


def clipped_policy(rng: Rng, has_critic: bool) -> Job:
    """That bandit, with one update to a batch. So each ratio is 1, and the policy's loss is zero by
    design. Without a critic, 8 samples of a digit are each other's baseline."""
    start = policy_gradients(rng)

    def loss(params: Params, batch: Any) -> jax.Array:
        logs, values = start.predict(params, batch)
        noise = jax.random.gumbel(jax.random.key(batch[2]), (1 if has_critic else 8, *logs.shape))
        actions = (logs + noise).argmax(2).T
        rewards, taken = actions == batch[1][:, None], jnp.take_along_axis(logs, actions, 1)
        if has_critic:
            advantages = jax.nn.standardize(rewards - lax.stop_gradient(values)[:, None], 0)
            penalty = 0.5 * jnp.square(rewards[:, 0] - values).mean()
        else:
            advantages = jax.nn.standardize(rewards.astype(jnp.float32), 1)
            gap = jnp.take_along_axis(start.predict(start.params, batch)[0], actions, 1) - taken
            penalty = 0.04 * jnp.mean(jnp.expm1(gap) - gap)
        ratios = jnp.exp(taken - lax.stop_gradient(taken))
        return penalty - jnp.minimum(ratios * advantages, ratios.clip(0.8, 1.2) * advantages).mean()

    return dataclasses.replace(start, loss=loss)


def ppo(rng: Rng) -> Job:
    return clipped_policy(rng, has_critic=True)


def grpo(rng: Rng) -> Job:
    return clipped_policy(rng, has_critic=False)


def contrastive(rng: Rng) -> Job:
    def predict(params: Params, views: Any) -> Any:
        one, other = (mlp(params["net"], view) for view in views)
        one, other = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (one, other))
        return one @ other.T * jnp.exp(params["temperature"]), one

    def views(rng: Rng) -> Any:
        images = digits(rng)[0]
        return tuple(images + 0.1 * normal(rng, 128, 64) for _ in range(2))

    return Job(
        {"net": stack(rng, 64, 256, 256, 32), "temperature": jnp.float32(2.66)},
        views,
        lambda params, batch: xent(predict(params, batch)[0], jnp.arange(128)).mean(),
        predict,
        optax.lion(3e-4),
    )


def regression(rng: Rng) -> Job:
    """One batch, which it fits closely."""
    inputs = normal(rng, 256, 16)
    batch = inputs, np.tanh(inputs @ normal(rng, 16, 16) / 8)
    return Job(
        stack(rng, 16, 256, 256, 16),
        lambda _: batch,
        lambda params, batch: jnp.square(mlp(params, batch[0], jax.nn.gelu) - batch[1]).mean(),
        lambda params, batch: mlp(params, batch[0], jax.nn.gelu),
        optax.adam(optax.cosine_decay_schedule(3e-3, 300)),
        returns_gradients=True,
    )


def fine_tuning(rng: Rng) -> Job:
    """distilgpt2, on a few pages. It is downloaded."""
    import gpt2  # Of the examples.

    model, weights, text = gpt2.load(gpt2.fetch(gpt2.MODEL))
    text = np.asarray(text).ravel()[:2048]

    def predict(params: Params, batch: jax.Array) -> jax.Array:
        return jax.nn.log_softmax(model.logits(params, batch[:, :-1]))

    return Job(
        weights,
        lambda rng: windows(rng, text, 2, 32),
        lambda params, batch: xent(model.logits(params, batch[:, :-1]), batch[:, 1:]).mean(),
        predict,
        optax.adamw(5e-5),
    )


JOBS: dict[str, Callable[[Rng], Job]] = {
    make.__name__: make
    for make in (
        *(language_model, memorized_text, muon, recurrent, convnet, deep_convnet),
        *(vision_transformer, untrained_classifier, mixture_of_experts, vae, diffusion),
        *(policy_gradients, ppo, grpo, contrastive, regression, fine_tuning),
    )
}
