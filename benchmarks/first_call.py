"""What the first call of a train step costs, beside `jax.jit`'s: its time and its peak memory.

Each call has a process to itself, so that nothing is cached and the peak is its own.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import jax

import transformer
from bf16lower import Policy, precision_lower, to_bf16
from timing import describe_machine, markdown
from transformer import Config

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
    start = time.perf_counter()
    jax.block_until_ready((precision_lower(step, policy) if check else jax.jit(step))(*arguments))
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def rows_of(model: str, rounds: int) -> list[list[str]]:
    checks = None, *MODELS[model][2]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        runs = [list(pool.map(first_call, [model] * len(checks), checks)) for _ in range(rounds)]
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
    print(f"{describe_machine()}\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()
