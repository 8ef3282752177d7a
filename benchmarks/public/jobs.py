"""What a user would do with each model. The weights come from Hugging Face, where there are some.

The text is Python's reference manual, the pictures are crops of scikit-learn's two photographs, and
the sounds are chirps.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

GPT2, T5 = "distilbert/distilgpt2", "google-t5/t5-small"
Tree = Any
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


@dataclass(frozen=True)
class Job:
    """`fun(params, fixed, batch)` is a loss, or with no `rate`, the result that is wanted."""

    fun: Callable[[Tree, Tree, Tree], Any]
    params: Tree
    batch: Callable[[np.random.Generator], Tree]
    rate: float | None = 5e-5
    fixed: Tree = None

    def step(self, optimizer: optax.GradientTransformation) -> Callable[..., Any]:
        def train_step(params: Tree, state: Tree, fixed: Tree, batch: Tree) -> Any:
            loss, gradients = jax.value_and_grad(self.fun)(params, fixed, batch)
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state, loss

        return train_step


def _pretrained(kind: str, name: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    return getattr(transformers, f"Flax{kind}").from_pretrained(name)


def _passages(name: str, rows: int, length: int) -> Callable[[np.random.Generator], np.ndarray]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)  # type: ignore[no-untyped-call]
    tokens = np.array(tokenizer(" ".join(" ".join(topics.values()).split())).input_ids, np.int32)
    return lambda rng: tokens[
        rng.integers(len(tokens) - length, size=(rows, 1)) + np.arange(length)
    ]


def _pictures(rows: int, size: int) -> Callable[[np.random.Generator], Tree]:
    """With channels last, and each labelled by its photograph."""
    from sklearn.datasets import load_sample_images

    photographs = np.stack(load_sample_images().images).astype(np.float32) / 127.5 - 1

    def batch(rng: np.random.Generator) -> Tree:
        labels = rng.integers(2, size=rows, dtype=np.int32)
        corners = zip(labels, *rng.integers(427 - size, size=(2, rows)), strict=True)
        return np.stack([photographs[n, y : y + size, x : x + size] for n, y, x in corners]), labels

    return batch


def _next_token_loss(model: Any, params: Tree, tokens: jax.Array) -> Any:
    return cross_entropy(model(tokens[:, :-1], params=params).logits, tokens[:, 1:]).mean()


def gpt2(rows: int = 8, length: int = 128) -> Job:
    model = _pretrained("GPT2LMHeadModel", GPT2)
    batch = _passages(GPT2, rows, length + 1)
    return Job(
        lambda params, _, tokens: _next_token_loss(model, params, tokens), model.params, batch
    )


def gpt2_adapters(rank: int = 8) -> Job:
    """LoRA on each attention's first matrix."""
    model, rng = _pretrained("GPT2LMHeadModel", GPT2), np.random.default_rng(0)
    adapters = {
        jax.tree_util.keystr(path): (
            jnp.zeros((leaf.shape[0], rank)),
            jnp.asarray(rng.normal(0, leaf.shape[1] ** -0.5, (rank, leaf.shape[1])), "float32"),
        )
        for path, leaf in jax.tree.leaves_with_path(model.params)
        if "c_attn" in str(path) and leaf.ndim == 2
    }

    def loss(adapters: Tree, frozen: Tree, tokens: jax.Array) -> Any:
        def merged(path: Any, leaf: jax.Array) -> jax.Array:
            pair = adapters.get(jax.tree_util.keystr(path))
            return leaf + pair[0] @ pair[1] if pair else leaf

        return _next_token_loss(model, jax.tree.map_with_path(merged, frozen), tokens)

    return Job(loss, adapters, _passages(GPT2, 8, 129), 1e-3, model.params)


def gpt2_generation() -> Job:
    model = _pretrained("GPT2LMHeadModel", GPT2)

    def generate(params: Tree, _: None, prompts: jax.Array) -> Any:
        options = {"max_new_tokens": 32, "pad_token_id": model.config.eos_token_id}
        return model.generate(prompts, params=params, **options).sequences[:, prompts.shape[1] :]

    return Job(generate, model.params, _passages(GPT2, 16, 32), rate=None)


def _clip(*args: Any, a_max: Any = None, real: Any = jnp.clip, **named: Any) -> Any:
    """transformers uses a name that JAX has since dropped."""
    return real(*args, **named | ({} if a_max is None else {"max": a_max}))


def t5(rows: int = 8, length: int = 128) -> Job:
    """Given a passage, it writes the next."""
    jnp.clip = _clip  # type: ignore[assignment]
    model = _pretrained("T5ForConditionalGeneration", T5)

    def loss(params: Tree, _: None, tokens: jax.Array) -> Any:
        source, target = tokens[:, :length], tokens[:, length:]
        shifted = jnp.pad(target[:, :-1], ((0, 0), (1, 0)))
        logits = model(source, decoder_input_ids=shifted, params=params).logits
        return cross_entropy(logits, target).mean()

    return Job(loss, model.params, _passages(T5, rows, length + length // 2), 2e-4)


def vit() -> Job:
    model = _pretrained("ViTForImageClassification", "google/vit-base-patch16-224")

    def loss(params: Tree, _: None, batch: Tree) -> Any:
        logits = model(batch[0].transpose(0, 3, 1, 2), params=params).logits
        return cross_entropy(logits, batch[1]).mean()

    return Job(loss, model.params, _pictures(4, 224), 1e-5)


def resnet() -> Job:
    model = _pretrained("ResNetForImageClassification", "microsoft/resnet-50")

    def loss(params: Tree, statistics: Tree, batch: Tree) -> Any:
        held = {"params": params, "batch_stats": statistics}
        output, _ = model(batch[0].transpose(0, 3, 1, 2), params=held, train=True)
        return cross_entropy(output.logits, batch[1]).mean()

    return Job(loss, model.params["params"], _pictures(8, 224), fixed=model.params["batch_stats"])


def whisper() -> Job:
    from transformers import WhisperFeatureExtractor

    name = "openai/whisper-tiny"
    model = _pretrained("WhisperForConditionalGeneration", name)
    features, text = WhisperFeatureExtractor.from_pretrained(name), _passages(name, 2, 65)

    def batch(rng: np.random.Generator) -> Tree:
        time = np.arange(480_000) / 16_000
        sounds = [np.sin(time * rng.uniform(500, 3000) + 40 * np.sin(3 * time)) for _ in range(2)]
        return features(sounds, sampling_rate=16_000, return_tensors="np").input_features, text(rng)

    def loss(params: Tree, _: None, batch: Tree) -> Any:
        logits = model(batch[0], batch[1][:, :-1], params=params).logits
        return cross_entropy(logits, batch[1][:, 1:]).mean()

    return Job(loss, model.params, batch, 1e-5)


def mobilenet() -> Job:
    """From random weights."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV2((128, 128, 3), weights=None, classifier_activation=None)

    def loss(params: Tree, statistics: Tree, batch: Tree) -> Any:
        logits, _ = model.stateless_call(params, statistics, batch[0], training=True)
        return cross_entropy(logits, batch[1]).mean()

    trained, other = model.trainable_variables, model.non_trainable_variables
    return Job(loss, [v.value for v in trained], _pictures(16, 128), fixed=[v.value for v in other])


def unet() -> Job:
    """A small one of Stable Diffusion's kind, from random weights."""
    from diffusers import FlaxUNet2DConditionModel

    model = FlaxUNet2DConditionModel(  # type: ignore[no-untyped-call]
        in_channels=3,
        out_channels=3,
        block_out_channels=(128, 256),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=256,
    )
    pictures = _pictures(8, 32)

    def batch(rng: np.random.Generator) -> Tree:
        clean = pictures(rng)[0].transpose(0, 3, 1, 2)
        noise, text = (rng.standard_normal(s, np.float32) for s in (clean.shape, (8, 16, 256)))
        return 0.8 * clean + 0.6 * noise, rng.integers(1000, size=8, dtype=np.int32), text, noise

    def loss(params: Tree, _: None, batch: Tree) -> Any:
        return jnp.square(model.apply({"params": params}, *batch[:3]).sample - batch[3]).mean()

    return Job(loss, jax.jit(model.init_weights)(jax.random.key(0)), batch)


JOBS: dict[str, Callable[[], Job]] = {
    "distilgpt2": gpt2,
    "distilgpt2-adapters": gpt2_adapters,
    "distilgpt2-generation": gpt2_generation,
    "t5-small": t5,
    "vit-base": vit,
    "resnet-50": resnet,
    "whisper-tiny": whisper,
    "mobilenet-v2": mobilenet,
    "u-net": unet,
}
