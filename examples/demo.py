"""Train one small language model in f32, in plain bf16, and under the decorator, twice."""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import tqdm

from bf16lower import precision_lower, to_bf16, with_8bit_state

LAYERS, WIDTH, HEADS, CONTEXT, VOCABULARY = 2, 64, 4, 64, 256
BATCH = 16
LEARNING_RATE = 3e-5

Tree = Any
Step = Callable[[Tree, Tree, Any], tuple[Tree, Tree, jax.Array]]


def init(seed: int) -> Tree:
    rng = np.random.default_rng(seed)

    def normal(rows: int, columns: int, fan_in: int | None = None) -> jax.Array:
        return jnp.asarray(rng.normal(0, (fan_in or rows) ** -0.5, (rows, columns)), jnp.float32)

    def layer() -> Tree:
        return {
            "qkv": normal(WIDTH, 3 * WIDTH),
            "out": normal(WIDTH, WIDTH),
            "up": normal(WIDTH, 4 * WIDTH),
            "down": normal(4 * WIDTH, WIDTH),
        }

    return {
        "tokens": normal(VOCABULARY, WIDTH, fan_in=WIDTH),
        "positions": normal(CONTEXT, WIDTH, fan_in=WIDTH),
        "layers": [layer() for _ in range(LAYERS)],
        "head": normal(WIDTH, VOCABULARY),
    }


def rms_norm(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


def attention(layer: Tree, x: jax.Array) -> jax.Array:
    q, k, v = jnp.unstack((x @ layer["qkv"]).reshape(*x.shape[:2], 3, HEADS, -1), axis=2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(jnp.tri(CONTEXT, dtype=bool), scores, -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ layer["out"]


def loss_fn(params: Tree, text: Any) -> jax.Array:
    x = params["tokens"][text[:, :-1]] + params["positions"]
    for layer in params["layers"]:
        x += attention(layer, rms_norm(x))
        x += jax.nn.gelu(rms_norm(x) @ layer["up"]) @ layer["down"]
    logits = rms_norm(x) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()


def make_step(optimizer: optax.GradientTransformation) -> Step:
    def step(params: Tree, opt_state: Tree, text: Any) -> tuple[Tree, Tree, jax.Array]:
        loss, grads = jax.value_and_grad(loss_fn)(params, text)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    return step


def load_text(steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Training batches and one held-out batch, as bytes of Python's reference manual."""
    text = np.frombuffer("\n".join(topics.values()).encode(), np.uint8).astype(np.int32)
    rows = text[: len(text) - len(text) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    rng = np.random.default_rng(0)
    held_out, training = np.split(rng.permutation(rows), [16 * BATCH])
    return rng.choice(training, (steps, BATCH)), held_out


@dataclass(frozen=True)
class Run:
    losses: list[float]
    final_loss: float
    step_seconds: float
    state_bytes: int


def train(name: str, step: Step, state: Tree, batches: np.ndarray, held_out: np.ndarray) -> Run:
    params, opt_state = jax.tree.map(jnp.copy, state)  # The step donates its state.
    losses, seconds = [], []
    progress = tqdm(batches, desc=f"{name:<22}", unit="step", mininterval=1)
    for text in progress:
        start = time.perf_counter()
        params, opt_state, loss = jax.block_until_ready(step(params, opt_state, text))
        seconds.append(time.perf_counter() - start)
        losses.append(float(loss))
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    # Every run is judged by the same f32 code, so only its weights count.
    final_loss = jax.jit(loss_fn)(optax.tree.cast(params, jnp.float32), held_out)
    state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves((params, opt_state)))
    return Run(losses, float(final_loss), statistics.median(seconds), state_bytes)


def plot(runs: Mapping[str, Run], path: Path) -> None:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    # The last curves lie on the first, so the first is the widest.
    styles = [("0.7", 5.0), ("tab:red", 1.5), ("tab:blue", 2.5), ("tab:orange", 1.0)]
    for (name, run), (color, width) in zip(runs.items(), styles, strict=True):
        smooth = [np.mean(run.losses[max(n - 9, 0) : n + 1]) for n in range(len(run.losses))]
        axes.plot(smooth, color=color, linewidth=width, label=name)
    axes.set(xlabel="step", ylabel="training loss (mean of 10 steps)")
    axes.set_title(f"One step function, AdamW at a learning rate of {LEARNING_RATE:g}")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)


def main(arguments: Sequence[str] | None = None) -> dict[str, Run]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--plot", type=Path, default=Path("build/demo.png"))
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error(f"--steps cannot be {options.steps}; pass 1 or more.")

    print(
        f"A {LAYERS}-layer byte-level transformer learns Python's reference manual for "
        f"{options.steps} AdamW steps.\nThe learning rate is a fine-tuning one, {LEARNING_RATE:g}, "
        "chosen because plain bf16 stalls there:\nmost updates are under half the gap between two "
        "bf16 weights, and are rounded away.\n",
        flush=True,
    )
    optimizer = optax.adamw(optax.cosine_decay_schedule(LEARNING_RATE, options.steps))
    params = init(seed=0)
    state = params, optimizer.init(params)
    batches, held_out = load_text(options.steps)

    step = make_step(optimizer)
    plain = jax.jit(step, donate_argnums=(0, 1))
    lowered = precision_lower(step, donate_argnums=(0, 1))
    coded = with_8bit_state(optimizer)
    ways: dict[str, tuple[Step, Tree]] = {
        "f32": (plain, state),
        "plain bf16": (plain, to_bf16(state)),
        "bf16, @precision_lower": (lowered, to_bf16(state)),
        "and with_8bit_state": (
            precision_lower(make_step(coded), donate_argnums=(0, 1)),
            (to_bf16(params), coded.init(params)),
        ),
    }
    runs = {name: train(name, *way, batches, held_out) for name, way in ways.items()}

    print(f"\n{'':<22}{'final loss':>12}{'against f32':>13}{'step time':>12}{'state':>12}")
    for name, run in runs.items():
        change = run.final_loss / runs["f32"].final_loss - 1
        print(
            f"{name:<22}{run.final_loss:>12.4f}{change:>+13.2%}"
            f"{run.step_seconds * 1e3:>9.1f} ms{run.state_bytes / 2**10:>8.0f} KiB"
        )
    print("The final loss is on held-out text. State is the weights and Adam's two moments.")
    print(f"\n{lowered.report(*to_bf16(state), batches[0])}")
    plot(runs, options.plot)
    print(f"\nThe curves are in {options.plot}.")
    return runs


if __name__ == "__main__":
    main()
