"""The loss that bf16 weights with 8-bit optimizer state reach, beside f32's on the same batches."""

import argparse
import re
from collections import Counter
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib

from benchmarks.harness import tables
from benchmarks.models import transformer
from benchmarks.public import jobs
from benchmarks.public.jobs import Job
from bf16lower import precision_lower, to_bf16, with_8bit_state

MOST_GAP = 0.01
Optimizer = Callable[[optax.Schedule], optax.GradientTransformation]


def words() -> Job:
    """Each distinct word has a row, and most rows get no gradient in a step."""
    text = re.findall(r"\w+|\S", " ".join(topics.values()))
    numbers = {word: number for number, word in enumerate(Counter(text))}
    tokens = np.array([numbers[word] for word in text], np.int32)
    params = transformer.init(transformer.Config(2, 64, len(numbers)))

    def batch(rng: np.random.Generator) -> np.ndarray:
        return tokens[rng.integers(len(tokens) - 65, size=(8, 1)) + np.arange(65)]

    return Job(lambda params, _, batch: transformer.loss(params, batch), params, batch)


def clipped(rate: optax.Schedule) -> optax.GradientTransformation:
    """As fine-tuning scripts have it."""
    return optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate))


# The job, the optimizer, its rate and the steps.
RUNS: dict[str, tuple[Callable[[], Job], Optimizer, float, int]] = {
    "words-adamw": (words, optax.adamw, 3e-3, 500),
    "words-lion": (words, optax.lion, 5e-4, 500),
    "words-momentum": (words, lambda rate: optax.sgd(rate, momentum=0.9), 0.1, 500),
    "words-muon": (words, optax.contrib.muon, 5e-3, 500),
    "distilgpt2": (lambda: jobs.gpt2(4, 64), clipped, 5e-5, 60),
    "t5-small": (lambda: jobs.t5(4, 64), clipped, 2e-4, 60),
}


def final_loss(job: Job, optimizer: Any, jit: Any, params: Any, steps: int) -> tuple[float, float]:
    """On batches of its own, in f32; and the bytes that a parameter took."""
    state = jax.tree.map(jnp.copy, (params, optimizer.init(params)))
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / optax.tree.size(params)
    step, rng = jit(job.step(optimizer), donate_argnums=(0, 1)), np.random.default_rng(0)
    for _ in range(steps):
        state = step(*state, job.fixed, job.batch(rng))[:2]
    wide, loss = optax.tree.cast(state[0], jnp.float32), jax.jit(job.fun)
    rng = np.random.default_rng(1)
    return float(np.mean([loss(wide, job.fixed, job.batch(rng)) for _ in range(16)])), size


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="run", help=f"of {', '.join(RUNS)}")
    rows, failed = (
        [["", "at first", "f32", "8 bits", "gap", "f32 at 1.001× the rate", "bytes a parameter"]],
        [],
    )
    for name in parser.parse_args().runs or RUNS:
        make_job, make_optimizer, rate, steps = RUNS[name]
        job, optimizer = make_job(), make_optimizer(optax.cosine_decay_schedule(rate, steps))
        first, _ = final_loss(job, optimizer, jax.jit, job.params, 0)
        right, _ = final_loss(job, optimizer, jax.jit, job.params, steps)
        # How much a run owes to chance.
        nudged = make_optimizer(optax.cosine_decay_schedule(1.001 * rate, steps))
        again, _ = final_loss(job, nudged, jax.jit, job.params, steps)
        coded, params = with_8bit_state(optimizer), to_bf16(job.params)
        got, size = final_loss(job, coded, precision_lower, params, steps)
        losses, gap = (f"{loss:.3f}" for loss in (first, right, got)), got / right - 1
        tables.add(rows, name, *losses, f"{gap:+.2%}", f"{again / right - 1:+.2%}", f"{size:.2f}")
        failed += [f"{name} is within {MOST_GAP:.0%} of f32"] * (not abs(gap) <= MOST_GAP)
    tables.show(rows)
    return tables.exit_status(failed)


if __name__ == "__main__":
    raise SystemExit(main())
