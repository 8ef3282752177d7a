"""What the first call of a train step costs, beside `jax.jit`'s: its time and its peak memory.

Each call has a process to itself, so that nothing is cached and the peak is its own.
"""

import argparse
import functools
import statistics

import jax

from benchmarks.harness import tables
from benchmarks.harness.once import in_new_process, peak_bytes, timed
from benchmarks.models import transformer
from benchmarks.models.transformer import Config
from bf16lower import Policy, precision_lower, to_bf16

# The deep model is narrow, so that compiling it, not running it, sets the time and the peak.
MODELS = {
    "f32": (Config(), False, ("warn", "off")),
    "bf16": (Config(), True, ("warn", "off")),
    "48-layers-bf16": (Config(48, 64, 256, batch=2, length=16), True, ("off",)),
}


def first_call(model: str, check: str | None) -> tuple[float, int]:
    config, in_bf16, _ = MODELS[model]
    params = transformer.init(config)
    state = params, transformer.OPTIMIZER.init(params)
    arguments = *(to_bf16(state) if in_bf16 else state), transformer.tokens(config)
    jax.block_until_ready(arguments)
    step = transformer.train_step()
    # With f32 state, only narrowed matmuls give the check something to do on every CPU.
    policy = Policy(check=check or "off", matmul="auto" if in_bf16 else "all")
    jit = functools.partial(precision_lower, policy=policy) if check else jax.jit
    return timed(lambda: jax.block_until_ready(jit(step)(*arguments)))[1], peak_bytes()


def rows_of(model: str, rounds: int) -> list[list[str]]:
    checks = None, *MODELS[model][2]
    runs = [[in_new_process(first_call, model, check) for check in checks] for _ in range(rounds)]
    plain = f"{statistics.median(run[0][0] for run in runs):.1f} s"

    def ratio(place: int, figure: int) -> str:
        return f"{statistics.median(run[place][figure] / run[0][figure] for run in runs):.2f}×"

    return [[model, plain, check, ratio(n, 0), ratio(n, 1)] for n, check in enumerate(checks) if n]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="model", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows = [["state", "jax.jit", "check", "time", "peak memory"]]
    for model in options.models or MODELS:
        rows += rows_of(model, options.rounds)
    tables.show(rows)


if __name__ == "__main__":
    main()
