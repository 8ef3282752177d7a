"""What the check adds: to a first call's peak memory, to a repaired call, and to a long run."""

import argparse
import functools
import itertools
import statistics
import time
import warnings
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks.harness import tables
from benchmarks.harness.once import in_new_process, peak_bytes, timed
from benchmarks.models import transformer
from benchmarks.models.transformer import Config
from bf16lower import Policy, PrecisionWarning, precision_lower, to_bf16
from bf16lower._check.checked_call import CheckedCall

MOST_PEAK, MOST_ADDED, MOST_FOR_A_REPAIR, LEAST_LEFT_NARROW = 1.15, 0.04, 4, 0.8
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


def repaired_call(model: str, fault: str, policy: Policy | None) -> tuple[float, float]:
    """The seconds and the narrowed share of a step with one ill-conditioned product. That makes a
    further result, or it makes the norm's scale, and so every gradient."""
    config, in_bf16 = MODELS[model]
    _, state, batch = started(config, in_bf16, None)
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((16, 64), (64, config.width)))

    def loss(params: Any, batch: jax.Array, x: Any, w: Any) -> jax.Array:
        scale = params["norm"]["scale"] * (1 + shifted(x, w)[0] / 16).astype(params["head"].dtype)
        return transformer.loss(params | {"norm": params["norm"] | {"scale": scale}}, batch)

    def shifted(x: Any, w: Any) -> Any:
        return (x + 3000) @ (w - w.mean(0))

    def faulty(params: Any, moments: Any, batch: jax.Array, x: Any, w: Any) -> Any:
        if fault == "in the model":
            return transformer.train_step(loss)(params, moments, batch, x, w)
        return *transformer.train_step()(params, moments, batch), shifted(x, w)

    jit = functools.partial(precision_lower, policy=policy) if policy else jax.jit
    step = jit(faulty, donate_argnums=(0, 1))
    with warnings.catch_warnings(action="ignore", category=PrecisionWarning):
        results, seconds = timed(lambda: jax.block_until_ready(step(*state, batch, x, w)))
    if policy is None:
        return seconds, 0
    report = step.report(*results[:2], batch, x, w)
    assert "repaired" in report.check, report.check
    return seconds, report.narrowed_share


def repairs() -> list[str]:
    rows, failed = [["step", "fault", "`jax.jit`", "repaired first call", "left narrow"]], []
    for model, fault in itertools.product(list(MODELS)[:4], ("beside it", "in the model")):
        seconds, _ = in_new_process(repaired_call, model, fault, None)
        ours, share = in_new_process(repaired_call, model, fault, POLICIES["narrowed"])
        tables.add(rows, model, fault, f"{seconds:.1f} s", f"{ours / seconds:.1f}×", f"{share:.0%}")
        is_slow, name = ours > MOST_FOR_A_REPAIR * seconds, f"{model}, {fault}"
        failed += [f"{name}: a repair takes at most {MOST_FOR_A_REPAIR}×"] * is_slow
        failed += [f"{name}: {LEAST_LEFT_NARROW:.0%} stays narrow"] * (share < LEAST_LEFT_NARROW)
    tables.show(rows)
    return failed


def long_run(calls: int) -> list[str]:
    """The calls that are not checked are the rival of those that are."""
    step, state, _ = started(Config(), False, POLICIES["narrowed"])
    seconds, due = {}, []
    judgment = CheckedCall.judgment
    with mock.patch.object(CheckedCall, "judgment", lambda c: due.append(number) or judgment(c)):
        for number in range(1, calls + 1):
            batch = transformer.tokens(Config(), number)
            start = time.perf_counter()
            *state, _ = jax.block_until_ready(step(*state, batch))
            seconds[number] = time.perf_counter() - start
    usual = statistics.median(seconds.values())
    added = sum(seconds[number] - usual for number in due[1:]) / (usual * calls)
    checked = ", ".join(map(str, due[1:]))
    heading = ["calls of `transformer`", "each", "checked again at", "time added"]
    tables.show([heading, [f"{calls:,}", f"{1e3 * usual:.0f} ms", checked, f"{added:.1%}"]])
    return [f"later checks add under {MOST_ADDED:.0%}"] * (added >= MOST_ADDED)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["peaks", "repairs", "long-run"])
    parser.add_argument("--calls", type=int, default=2000)
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=list(POLICIES))
    options = parser.parse_args()
    parts = {
        "peaks": lambda: peaks(options.policies),
        "repairs": repairs,
        "long-run": lambda: long_run(options.calls),
    }
    return tables.exit_status(parts[options.part]())


if __name__ == "__main__":
    raise SystemExit(main())
