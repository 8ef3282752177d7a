"""What the check adds: to a first call's peak memory, and to the time of a long run."""

import argparse
import functools
import statistics
import time
from typing import Any

import jax

from benchmarks.harness import tables
from benchmarks.harness.once import in_new_process, peak_bytes, timed
from benchmarks.models import transformer
from benchmarks.models.transformer import Config
from bf16lower import Policy, precision_lower, to_bf16

MOST_PEAK, MOST_ADDED = 1.15, 0.05
POLICIES = {
    "narrowed": Policy(matmul="all"),
    "f32": Policy(matmul="off"),
    "min": Policy(matmul="all", memory_budget="min"),
}
# With whether the state is bf16. The last is narrow, so that compiling it sets the peak.
MODELS = {
    "50M parameters": (Config(12, 512, 12288), False),
    "50M parameters in bf16": (Config(12, 512, 12288), True),
    "attention over 4,096": (Config(2, 256, batch=1, length=4096), False),
    "48 layers": (Config(48, 256, 4096, batch=4), False),
    "48 narrow layers in bf16": (Config(48, 64, 256, batch=2, length=16), True),
}


def started(config: Config, in_bf16: bool, policy: Policy | None) -> tuple[Any, Any, jax.Array]:
    """With no policy, the step is `jax.jit`'s."""
    params = transformer.init(config)
    params = to_bf16(params) if in_bf16 else params
    jit = functools.partial(precision_lower, policy=policy) if policy else jax.jit
    step = jit(transformer.train_step(), donate_argnums=(0, 1))
    return step, (params, transformer.OPTIMIZER.init(params)), transformer.tokens(config)


def first_call(model: str, policy: Policy | None) -> tuple[float, int]:
    """In a process of its own, so that nothing is cached and the peak is its own."""
    step, state, batch = started(*MODELS[model], policy)
    (*state, _), seconds = timed(lambda: jax.block_until_ready(step(*state, batch)))
    return seconds, peak_bytes()


def peaks(policies: list[str]) -> list[str]:
    rows, failed = [["first call", "`jax.jit`", *policies]], []
    for model in MODELS:
        seconds, peak = in_new_process(first_call, model, None)
        ours = {name: in_new_process(first_call, model, POLICIES[name]) for name in policies}
        cells = (f"{each[1] / peak:.2f}× in {each[0] / seconds:.1f}×" for each in ours.values())
        tables.add(rows, model, f"{peak >> 20:,} MiB in {seconds:.1f} s", *cells)
        over = (name for name, each in ours.items() if each[1] > MOST_PEAK * peak)
        failed += [f"{model}, {name}: the peak is at most {MOST_PEAK}×" for name in over]
    tables.show(rows)
    return failed


def long_run(calls: int) -> list[str]:
    """The calls that are looked at are those at powers of two, so the others are their rival."""
    step, state, _ = started(Config(), False, POLICIES["narrowed"])
    seconds = {}
    for number in range(1, calls + 1):
        batch = transformer.tokens(Config(), number)
        start = time.perf_counter()
        *state, _ = jax.block_until_ready(step(*state, batch))
        seconds[number] = time.perf_counter() - start
    due = [2**power for power in range(1, calls.bit_length())]
    usual = statistics.median(seconds.values())
    added = sum(seconds[number] - usual for number in due) / (usual * calls)
    checked = ", ".join(str(number) for number in due if seconds[number] > 2 * usual)
    heading = ["calls of `transformer`", "each", "checked again at", "time added"]
    tables.show([heading, [f"{calls:,}", f"{1e3 * usual:.0f} ms", checked, f"{added:.1%}"]])
    return [f"later checks add under {MOST_ADDED:.0%}"] * (added >= MOST_ADDED)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["peaks", "long-run"])
    parser.add_argument("--calls", type=int, default=2000)
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=list(POLICIES))
    options = parser.parse_args()
    is_long = options.part == "long-run"
    return tables.exit_status(long_run(options.calls) if is_long else peaks(options.policies))


if __name__ == "__main__":
    raise SystemExit(main())
