"""Time, memory and error of each workload: in f32, in bf16 by other means, and lowered."""

import argparse
import importlib.metadata
import sys
import time
from collections.abc import Sequence

import jax

from bf16lower import Policy
from contestants import Contestant, contestants
from timing import describe_machine, markdown, race, relative_error, total_bytes
from workloads import WORKLOADS

SHORTEST_TURN = 0.1  # Seconds.


def rows_of(name: str, entered: dict[str, Contestant], rounds: int) -> list[list[str]]:
    baseline = entered["f32"]
    jax.block_until_ready(baseline.call())
    start = time.perf_counter()
    jax.block_until_ready(baseline.call())
    calls = max(1, round(SHORTEST_TURN / (time.perf_counter() - start)))
    timings = race({label: c.call for label, c in entered.items()}, rounds=rounds, calls=calls)
    rows = []
    for label, contestant in entered.items():
        memory, timing = contestant.memory, timings[label]
        sizes = [memory.temp_size_in_bytes, total_bytes(memory)] if memory else []
        rows.append(
            [
                name if contestant is baseline else "",
                label,
                str(timing),
                f"{timing.speedup_over(timings['f32']):.2f}×",
                *([f"{size / 2**20:.1f}" for size in sizes] or ["", ""]),
                f"{relative_error(contestant.answer, baseline.answer):.2%}",
            ]
        )
    return rows


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of: {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--matmul", choices=["auto", "all", "off"], default="auto")
    parser.add_argument("--no-torch", action="store_true", help="leave PyTorch out")
    options = parser.parse_args(arguments)
    for name in set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)}")

    rows = [["workload", "contestant", "time", "speed", "temporary MiB", "total MiB", "error"]]
    for name in options.workloads or WORKLOADS:
        print(f"Running {name}", file=sys.stderr)
        entered = contestants(
            WORKLOADS[name](), Policy(matmul=options.matmul), not options.no_torch
        )
        rows += rows_of(name, entered, options.rounds)
    peers = [name for name in ("jmp", "torch") if name in sys.modules]
    versions = "".join(f", {name} {importlib.metadata.version(name)}" for name in peers)
    print(f"{describe_machine()}{versions}\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()
