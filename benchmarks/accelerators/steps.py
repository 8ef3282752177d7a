"""Compile train steps for four H100s or four TPU v5e chips, with no device, and check the result.

Run it through `make check-accelerators`, which takes the network away first.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.accelerators.workloads import WORKLOADS, Workload
from benchmarks.harness import tables
from benchmarks.harness.compiled_hlo import CompiledModule
from benchmarks.harness.deviceless import absent_devices, check_offline, deviceless_parser
from bf16lower import Policy, precision_lower
from bf16lower_passes.declarations import LegalizeCpu

POLICY = Policy(matmul="all")
LARGE_OPERAND = 4096  # Elements. A matmul is large if both operands are.
MOST_OF_BY_HAND = 1.1
LIMITED = {"temporary memory": "temporary_bytes", "the count of bytes accessed": "accessed_bytes"}
LEAST_THAT_MATTERS = 2**23  # Bytes. Any device holds this many, and moves them in microseconds.


@dataclass(frozen=True)
class Figures:
    """What one executable does, on one device."""

    large_matmuls: int
    bf16_matmuls: int
    highest_matmuls: int
    narrow_wire_bytes: int
    wide_wire_bytes: int
    truncated_elements: int  # From u32 to u16, as stochastic rounding ends.
    barriers: int
    temporary_bytes: int
    accessed_bytes: int

    @classmethod
    def of(cls, lowered: Any, dump: Path | None) -> "Figures":
        compiled = lowered.compile()
        if dump:
            dump.write_text(compiled.as_text())
        module = CompiledModule(compiled.as_text())
        large = [
            one
            for one in module
            if one.is_matmul and min(array.elements for array in one.inputs[:2]) >= LARGE_OPERAND
        ]
        wire = [array for one in module.collectives() for array in one.inputs]
        # With no device, only the TPU's compiler gives a count of its own.
        costs = compiled.cost_analysis()
        return cls(
            large_matmuls=len(large),
            bf16_matmuls=sum({a.dtype for a in one.inputs[:2]} == {"bf16"} for one in large),
            highest_matmuls=sum(one.is_highest for one in large),
            narrow_wire_bytes=sum(array.bytes for array in wire if array.bits <= 16),
            wide_wire_bytes=sum(array.bytes for array in wire if array.bits > 16),
            truncated_elements=sum(
                one.results[0].elements
                for one in module
                if one.opcode == "convert"
                and (one.inputs[0].dtype, one.results[0].dtype) == ("u32", "u16")
            ),
            barriers=lowered.as_text().count("optimization_barrier"),
            temporary_bytes=compiled.memory_analysis().temp_size_in_bytes,
            accessed_bytes=int(costs["bytes accessed"]) if costs else module.bytes_accessed(),
        )


def checks(
    target: str, workload: Workload, report: Any, ours: Figures, by_hand: Figures | None
) -> Iterator[tuple[str, bool]]:
    yield "the target is detected", report.target == target
    yield (
        "large matmuls take bf16 operands",
        0 < ours.bf16_matmuls == ours.large_matmuls - ours.highest_matmuls,
    )
    yield "just the guarded matmuls are HIGHEST", ours.highest_matmuls == workload.guarded

    gradients = [4 * leaf.size for leaf in jax.tree.leaves(workload.state["params"])]
    small = sum(size for size in gradients if size < POLICY.min_collective_bytes)
    # Losses and batch statistics stay exact too, and XLA merges them with the small gradients.
    exact = small + POLICY.min_collective_bytes
    yield "large gradient collectives are 16-bit", ours.wide_wire_bytes <= exact

    state = sum(leaf.size for leaf in jax.tree.leaves(workload.state) if leaf.dtype == "bfloat16")
    yield "bf16 state is rounded stochastically", ours.truncated_elements >= state
    for_cpu = any(one.stage == LegalizeCpu.flag() for one in report.decisions)
    yield "nothing is there for the CPU's sake", not for_cpu

    if by_hand:
        limit = f"at most {MOST_OF_BY_HAND}× bf16 by hand"
        for what, field in LIMITED.items():
            mine, theirs = getattr(ours, field), getattr(by_hand, field)
            yield f"{what} is {limit}", mine <= max(MOST_OF_BY_HAND * theirs, LEAST_THAT_MATTERS)


def row(name: str, ours: Figures, by_hand: Figures | None, f32: Figures) -> list[str]:
    def three_ways(field: str) -> str:
        sizes = [getattr(each, field) / 2**20 if each else None for each in (f32, by_hand, ours)]
        text = " / ".join("–" if size is None else f"{size:,.1f}" for size in sizes)
        return f"{text} ({sizes[2] / sizes[1]:.2f}×)" if sizes[1] and sizes[2] else text

    return [
        name,
        f"{ours.bf16_matmuls} of {ours.large_matmuls}",
        str(ours.highest_matmuls),
        f"{ours.narrow_wire_bytes / 2**10:,.0f} / {ours.wide_wire_bytes / 2**10:,.0f}",
        f"{ours.truncated_elements:,}",
        three_ways("temporary_bytes"),
        three_ways("accessed_bytes"),
    ]


HEADING = [
    "step",
    "large matmuls in bf16",
    "`HIGHEST`",
    "collectives, 16-bit / wider (KiB)",
    "elements rounded stochastically",
    "temporary memory (MiB)",
    "bytes accessed (MiB)",
]


def check(
    target: str, name: str, mesh: Mesh, dump: Path | None, rows: list[list[str]]
) -> list[str]:
    """Add a workload's row, and return the checks that it fails."""
    workload = WORKLOADS[name]()
    replicated, by_rows = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("data",)))
    state = jax.tree.map(lambda x: x.update(sharding=replicated), workload.state)
    batch = jax.tree.map(
        lambda x: x.update(sharding=by_rows if x.ndim else replicated), workload.batch
    )
    arguments = state, batch
    widened = jax.tree.map(
        lambda x: x.update(dtype=np.float32) if x.dtype == "bfloat16" else x, arguments
    )
    options: dict[str, Any] = {"donate_argnums": 0, "out_shardings": replicated}

    def figures(way: str, step: Callable[..., Any], arguments: Any) -> Figures:
        jitted: Any = step if way == "lowered" else jax.jit(step, **options)
        return Figures.of(jitted.lower(*arguments), dump and dump / f"{target}-{name}-{way}.hlo")

    lowered = precision_lower(workload.step, POLICY, **options)
    ours = figures("lowered", lowered, arguments)
    by_hand = figures("by-hand", workload.by_hand, arguments) if workload.by_hand else None
    tables.add(rows, *row(name, ours, by_hand, figures("f32", workload.step, widened)))
    results = checks(target, workload, lowered.report(*arguments), ours, by_hand)
    return [f"{name}: {claim}" for claim, holds in results if not holds]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = deviceless_parser(__doc__)
    parser.add_argument("target", choices=["gpu", "tpu"])
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args(arguments)
    check_offline(parser, options)

    jax.config.update("jax_platforms", "cpu")
    devices = absent_devices(options.target, options.gpu_spec)
    mesh = Mesh(np.array(devices), ("data",))
    rows, failed = [HEADING], []
    for name in options.only:
        failed += check(options.target, name, mesh, options.dump, rows)
    machine = tables.compiled_for(f"{len(devices)} × {devices[0].device_kind}")
    tables.show(rows, "memory is f32 / bf16 by hand / decorated (against by hand)", machine)
    return tables.exit_status(failed)


if __name__ == "__main__":
    sys.exit(main())
