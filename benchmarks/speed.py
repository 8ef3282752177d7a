"""Time, memory and error of each workload: in f32, in bf16 by other means, and lowered."""

import argparse
import importlib.metadata
import sys
import time
from collections.abc import Sequence

import jax

from bf16lower import Policy
from contestants import Contestant, contestants
from timing import describe_machine, markdown, race, relative_error
from workloads import WORKLOADS

SHORTEST_TURN = 0.1  # Seconds.


def row_of(name: str, entered: dict[str, Contestant], rounds: int) -> dict[str, str]:
    baseline = entered["f32"]
    jax.block_until_ready(baseline.call())
    start = time.perf_counter()
    jax.block_until_ready(baseline.call())
    calls = max(1, round(SHORTEST_TURN / (time.perf_counter() - start)))
    timings = race(
        {label: c.call for label, c in entered.items()}, rounds=rounds, calls=calls, warmup=1
    )
    row = {"workload": name, "f32": str(timings["f32"])}
    for label, timing in timings.items():
        if label != "f32":
            row[label] = f"{timing.speedup_over(timings['f32']):.2f}×"
    compared = [entered[label] for label in ("f32", "by hand", "bf16lower")]
    sizes = (contestant.memory.temp_size_in_bytes / 2**20 for contestant in compared)
    errors = (relative_error(contestant.answer, baseline.answer) for contestant in compared[1:])
    row["temporary MiB"] = " / ".join(f"{size:,.1f}" for size in sizes)
    row["error"] = " / ".join(f"{error:.2%}" for error in errors)
    return row


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of: {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--matmul", choices=["auto", "all", "off"], default="auto")
    parser.add_argument("--no-jmp", action="store_true", help="leave jmp out")
    parser.add_argument("--no-torch", action="store_true", help="leave PyTorch out")
    options = parser.parse_args(arguments)
    for name in set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)}")

    rows = []
    for name in options.workloads or WORKLOADS:
        entered = contestants(
            WORKLOADS[name](),
            Policy(matmul=options.matmul),
            not options.no_jmp,
            not options.no_torch,
        )
        rows.append(row_of(name, entered, options.rounds))
        print(*rows[-1].values(), sep=" | ", file=sys.stderr)
    columns = list(max(rows, key=len))
    table = [columns, *([row.get(column, "–") for column in columns] for row in rows)]
    peers = [name for name in ("jmp", "torch") if any(name in column for column in columns)]
    versions = "".join(f", {name} {importlib.metadata.version(name)}" for name in peers)
    print(f"{describe_machine()}{versions}\n\n{markdown(table)}\n")
    print("Memory is f32 / by hand / bf16lower, and error by hand / bf16lower.")


if __name__ == "__main__":
    main()
