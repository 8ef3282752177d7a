"""Train ordinary programs with every matmul narrowed, and show how near each limit they come.

Each is trained with f32 state and with bf16 state. Its predictions are checked as well as its step.
It must end within 1% of f32's loss, or inside the spread of f32's losses over other seeds.
"""

import argparse
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax

from benchmarks.check.programs import JOBS, Job
from benchmarks.harness import tables
from bf16lower import Policy, PrecisionWarning, precision_lower, to_bf16
from bf16lower._check.checked_call import CheckedCall
from bf16lower_passes.report.summary import Totals

LIMITS = (
    "distance",
    "variation",
    "neighbours",
    "nats",
    "change",
    "direction",
    "size",
    "leaf",
    "gradient",
    "part",
)
LEAST_NARROWED, MOST_GAP, SEEDS = 0.9, 0.01, 5


def functions(job: Job) -> tuple[Any, Any, Any]:
    """The gradients, the update, and the two together."""

    def gradients(params: Any, batch: Any) -> Any:
        loss, found = jax.value_and_grad(job.loss)(params, batch)
        return found, {"loss": loss, "gradient norm": optax.tree.norm(found)}

    def update(state: Any, found: Any) -> Any:
        updates, moments = job.optimizer.update(found, state[1], state[0])
        new = optax.apply_updates(state[0], updates), moments
        return jax.tree.map(lambda x, old: x.astype(old.dtype), new, state)

    def step(state: Any, batch: Any) -> Any:
        found, metrics = gradients(state[0], batch)
        return update(state, found), metrics

    return gradients, update, step


def last_loss_in_f32(name: str, steps: int, seed: int) -> float:
    job, rng = JOBS[name](np.random.default_rng(seed)), np.random.default_rng(seed + 1)
    step, state = jax.jit(functions(job)[2]), (job.params, job.optimizer.init(job.params))
    losses = []
    for _ in range(steps):
        state, metrics = step(state, job.batch(rng))
        losses.append(float(metrics["loss"]))
    return float(np.mean(losses[-10:]))


def train(
    job: Job, in_bf16: bool, steps: int, period: int, matmul: Any = "all"
) -> tuple[float, float, float]:
    """The first loss, the last, and the share of the step's FLOPs that are 16-bit."""
    gradients, update, step = functions(job)

    policy, rng = Policy(matmul=matmul, check_every=period), np.random.default_rng(1)
    params = jax.tree.map(jax.numpy.array, job.params)
    state = params, job.optimizer.init(params)
    state = to_bf16(state) if in_bf16 else state
    lowered = precision_lower(step, policy, donate_argnums=0)
    lowered_gradients, lowered_update = precision_lower(gradients, policy), precision_lower(update)
    predict = precision_lower(job.predict, Policy(matmul=matmul, check_every=1))
    losses = []
    for number in range(steps):
        batch = job.batch(rng)
        if number % period == 0:
            predict(state[0], batch)
        if job.returns_gradients:
            found, metrics = lowered_gradients(state[0], batch)
            state = lowered_update(state, found)
        else:
            state, metrics = lowered(state, batch)
        losses.append(float(metrics["loss"]))
    used = (lowered_gradients, state[0]) if job.returns_gradients else (lowered, state)
    report = used[0].report(used[1], batch)
    assert matmul == "auto" or report.check.startswith("checked"), report.check
    return losses[0], float(np.mean(losses[-10:])), Totals.of(report.decisions).narrowed_share


def measured(job: Job, *settings: Any) -> tuple[tuple[float, ...], dict[str, float], list[str]]:
    """What `train` gives; the worst error of each kind, as a share of its limit; the warnings."""
    worst, judgment_of = defaultdict[str, float](float), CheckedCall.judgment

    def noted(checking: CheckedCall) -> Any:
        judgment = judgment_of(checking)
        for verdict in judgment.judge.counted(judgment.results):
            for each in verdict.findings:
                worst[each.name] = max(worst[each.name], each.excess)
        return judgment

    with (
        mock.patch.object(CheckedCall, "judgment", noted),
        warnings.catch_warnings(record=True, action="always", category=PrecisionWarning) as said,
    ):
        figures = train(job, *settings)
    return figures, worst, [str(e.message) for e in said if e.category is PrecisionWarning]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="job", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--check-every", type=int, default=10)
    parser.add_argument("--matmul", choices=["all", "auto"], default="all")
    options = parser.parse_args(arguments)
    least = LEAST_NARROWED if options.matmul == "all" else 0  # Small matmuls do not gain.
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    rows, failed = [["program", "state", "loss", "f32's", "narrowed", *LIMITS]], []
    for name in options.jobs or JOBS:
        job = JOBS[name](np.random.default_rng(0))
        f32_losses = [last_loss_in_f32(name, options.steps, seed=0)]
        for state in ("f32", "bf16"):
            figures, worst, said = measured(
                job, state == "bf16", options.steps, options.check_every, options.matmul
            )
            first, last, narrowed = figures
            shares = (f"{worst[limit]:.0%}" if limit in worst else "" for limit in LIMITS)
            allowed, f32_text = MOST_GAP * abs(f32_losses[0]), f"{f32_losses[0]:.3g}"
            if abs(last - f32_losses[0]) > allowed:
                seeds = range(len(f32_losses), SEEDS)
                f32_losses += [last_loss_in_f32(name, options.steps, seed) for seed in seeds]
                allowed = float(np.ptp(f32_losses))
                f32_text += f" ({min(f32_losses):.3g} to {max(f32_losses):.3g})"
            losses = f"{first:.2g} to {last:.3g}", f32_text
            tables.add(rows, name, state, *losses, f"{narrowed:.0%}", *shares)
            is_off = abs(last - f32_losses[0]) > max(allowed, MOST_GAP * abs(f32_losses[0]))
            failed += [f"{name} with {state} state ends at f32's loss"] * is_off
            failed += [f"{name} with {state} state warns: {message}" for message in said]
            failed += [f"{name} is {least:.0%} narrowed"] * (narrowed < least)
    tables.show(rows)
    return tables.exit_status(failed)


if __name__ == "__main__":
    raise SystemExit(main())
