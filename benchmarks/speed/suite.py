"""Time, memory and error of each workload: in f32, in bf16 by other means, and lowered.

`make bench` runs this with glibc set to keep freed memory, for PyTorch's process too.
"""

import argparse
import contextlib
import importlib.metadata
from collections.abc import Sequence

import jax

from benchmarks.harness import tables
from benchmarks.harness.once import timed
from benchmarks.harness.timing import in_turns, race_turns, relative_error
from benchmarks.models.workloads import WORKLOADS
from benchmarks.rivals.contestants import Contestant, contestants
from benchmarks.rivals.torch_rival import TorchRival
from bf16lower import Policy

SHORTEST_TURN = 0.2  # Seconds.
PAUSE = 0.03
TORCH_WAYS = {"eager": False, "compiled": True}


def row_of(
    name: str, entered: dict[str, Contestant], rivals: dict[str, TorchRival], rounds: int
) -> dict[str, str]:
    baseline, ours = entered["f32"], entered["bf16lower"]
    jax.block_until_ready(ours.call())
    calls = max(1, int(SHORTEST_TURN / timed(in_turns(ours.call), 1)[1]))
    turns = {label: in_turns(contestant.call) for label, contestant in entered.items()}
    timings = race_turns(turns | rivals, rounds=rounds, calls=calls, warmup=2, pause=PAUSE)
    row = {"workload": name, "f32": str(timings["f32"])}
    for label in list(entered)[1:]:
        row[label] = f"{timings[label].speedup_over(timings['f32']):.2f}×"
    if rivals:
        way = min(rivals, key=lambda way: timings[way].median)
        row["PyTorch"] = f"{timings[way].speedup_over(timings['f32']):.2f}× {way}"
        row["against PyTorch"] = f"{timings['bf16lower'].speedup_over(timings[way]):.2f}×"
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
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter that has PyTorch")
    options = parser.parse_args(arguments)
    for name in set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)}")

    rows, versions = [], {} if options.no_jmp else {"jmp": importlib.metadata.version("jmp")}
    for name in options.workloads or WORKLOADS:
        workload = WORKLOADS[name]()
        entered = contestants(workload, Policy(matmul=options.matmul), not options.no_jmp)
        with contextlib.ExitStack() as processes:
            rivals = {}
            for way, compiles in TORCH_WAYS.items() if options.torch else ():
                rival = TorchRival(options.torch, workload, compiles)
                rivals[way] = processes.enter_context(contextlib.closing(rival))
                versions["torch"] = rival.version
            rows.append(row_of(name, entered, rivals, options.rounds))
        tables.progress(*rows[-1].values())
    columns = list(max(rows, key=len))
    table = [columns, *([row.get(column, "–") for column in columns] for row in rows)]
    tables.show(table, ", ".join(f"{name} {version}" for name, version in versions.items()))
    print("Memory is f32 / by hand / bf16lower, and error by hand / bf16lower.")


if __name__ == "__main__":
    main()
