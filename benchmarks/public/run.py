"""Each public model under the decorator, beside `jax.jit`: from the first call to the steady step.

Each first call has a process to itself. It is made twice, the second time with JAX's persistent
cache as the first has left it. The steady steps then take turns in one process.
"""

import argparse
import functools
import math
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from benchmarks.harness import tables
from benchmarks.harness.once import in_new_process, peak_bytes, timed
from benchmarks.harness.timing import race
from benchmarks.public.jobs import JOBS, Job
from bf16lower import Policy, PrecisionWarning, precision_lower
from bf16lower_passes.targets import detect_target

LEAST_SPEED, LEAST_WITH_BF16, MOST_FIRST, MOST_WARM, MOST_PEAK = 0.97, 1.4, 1.7, 2, 1.0
MOST_LOSS_ERROR, MOST_TOKENS_WRONG = 0.02, 0.25
STEPS = 3


@dataclass(frozen=True)
class Start:
    seconds: float
    peak: int
    results: np.ndarray  # The first losses, or tokens.
    warnings: list[str]


def runner(job: Job, policy: Policy | None) -> Callable[[], Any]:
    """Each call takes the next batch. It consumes the job's weights."""
    jit = functools.partial(precision_lower, policy=policy) if policy else jax.jit
    rng = np.random.default_rng(0)
    batches = [job.batch(rng) for _ in range(STEPS)]
    if job.rate is None:
        generate = jit(job.fun)
        return lambda: generate(job.params, job.fixed, batches[0])
    optimizer = optax.adamw(job.rate)
    step = jit(job.step(optimizer), donate_argnums=(0, 1))
    state = jax.block_until_ready([job.params, optimizer.init(job.params)])

    def call() -> Any:
        batches.append(batches.pop(0))
        *state[:], loss = jax.block_until_ready(step(*state, job.fixed, batches[-1]))
        return loss

    return call


def start(name: str, policy: Policy | None, cache: str, steps: int) -> Start:
    call = runner(JOBS[name](), policy)
    jax.config.update("jax_compilation_cache_dir", cache)
    with warnings.catch_warnings(record=True, action="always") as caught:
        first, seconds = timed(lambda: np.asarray(call()))
        results = np.array([first, *(call() for _ in range(steps - 1))])
    said = [str(each.message) for each in caught if each.category is PrecisionWarning]
    return Start(seconds, peak_bytes(), results, said)


def steady(name: str, policy: Policy, cache: str, rounds: int) -> tuple[float, float]:
    """`jax.jit`'s seconds for a step, and our speed. The checks have thinned out by then."""
    calls = {"jit": runner(JOBS[name](), None), "ours": runner(JOBS[name](), policy)}
    jax.config.update("jax_compilation_cache_dir", cache)
    times = race(calls, rounds=rounds, warmup=1)
    return times["jit"].median, times["ours"].speedup_over(times["jit"])


def measure(name: str, policy: Policy, rounds: int) -> tuple[list[str], list[str]]:
    with tempfile.TemporaryDirectory() as cache:
        theirs, ours = (in_new_process(start, name, way, cache, STEPS) for way in (None, policy))
        warm = [in_new_process(start, name, way, cache, 1).seconds for way in (None, policy)]
        step, speed = in_new_process(steady, name, policy, cache, rounds)
    first, peak, lead = ours.seconds / theirs.seconds, ours.peak / theirs.peak, step - step / speed
    behind = ours.seconds - theirs.seconds
    ahead = "1" if behind <= 0 else f"{1 + math.ceil(behind / lead):,}" if speed > 1.01 else "never"
    if is_training := theirs.results.ndim == 1:
        error, most = np.abs(ours.results / theirs.results - 1).max(), MOST_LOSS_ERROR
    else:  # After one other token, all are others.
        error, most = (ours.results != theirs.results)[0, :, 0].mean(), MOST_TOKENS_WRONG
    has_units = detect_target(jax.default_backend()) == "cpu-bf16"
    least = LEAST_WITH_BF16 if has_units and is_training else LEAST_SPEED
    claims = {
        f"is {least}× as fast": speed >= least,
        "has no higher peak": round(peak, 2) <= MOST_PEAK,
        f"starts within {MOST_FIRST}×": first <= MOST_FIRST,
        f"starts within {MOST_WARM}× from the cache": warm[1] <= MOST_WARM * warm[0],
        "is right": error <= most,
        f"does not warn: {ours.warnings}": not ours.warnings,
    }
    plain = f"{step:.2f} s, {theirs.peak / 2**30:.1f} GiB, {theirs.seconds:.0f} s"
    ratios = (f"{ratio:.2f}×" for ratio in (speed, peak, first, warm[1] / warm[0]))
    row = [name, plain, *ratios, ahead, f"{error:.2%}", str(len(ours.warnings))]
    return row, [f"{name} {claim}" for claim, holds in claims.items() if not holds]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="model", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--matmul", choices=["auto", "all"], default="auto")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    heading = "`jax.jit`: step, peak, first call", "speed", "peak", "first call", "from the cache"
    rows, failed = [["model", *heading, "ahead at step", "error", "warnings"]], []
    for name in options.models or JOBS:
        row, misses = measure(name, Policy(matmul=options.matmul), options.rounds)
        tables.add(rows, *row)
        failed += misses
    tables.show(rows)
    return tables.exit_status(failed)


if __name__ == "__main__":
    raise SystemExit(main())
