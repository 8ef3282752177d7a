"""Print results as Markdown, under the machine that they belong to. Progress goes to stderr."""

import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

Rows = Sequence[Sequence[str]]  # The first is the heading.


def show(rows: Rows, about: str = "", machine: str = "") -> None:
    """`machine` is for figures that are not this one's."""
    title = "; ".join(filter(None, (machine or describe_machine(), about)))
    print(f"{title}\n\n{markdown(rows)}\n", flush=True)


def add(rows: list[list[str]], *cells: str) -> None:
    """A row that took a while."""
    rows.append(list(cells))
    progress(*cells)


def progress(*cells: str) -> None:
    print(*cells, sep=" | ", file=sys.stderr, flush=True)


def exit_status(failed: Sequence[str]) -> int:
    """Print the claims that failed, too."""
    for claim in failed:
        print(f"FAILED {claim}")
    print(f"{len(failed)} of the checks failed." if failed else "Every check holds.")
    return 1 if failed else 0


def markdown(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in ruled)


def compiled_for(hardware: str) -> str:
    import jax

    return f"Compiled for {hardware}, and not run, with jax {jax.__version__}"


def describe_machine() -> str:
    """The hardware and the versions that a figure belongs to, in one line."""
    import jax  # Only now, so that a parent of measured processes stays small.

    from bf16lower_passes.targets import detect_target

    device = jax.devices()[0]
    hardware = f"{jax.device_count()} × {device.device_kind}"
    if device.platform == "cpu":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        hardware = f"{_processor()}, {cores} cores"
    return (
        f"{hardware} (target {detect_target(device.platform)}), "
        f"jax {jax.__version__}, Python {platform.python_version()}"
    )


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
