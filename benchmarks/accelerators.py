"""Compile train steps for four H100s or four TPU v5e chips, with no device, and check the result.

Run it through `make check-accelerators`, which takes the network away first.
"""

import argparse
import ctypes
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import cloud_tpu_init
from jax.experimental.topologies import get_topology_desc
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from accelerator_workloads import WORKLOADS, Workload
from bf16lower import Policy, precision_lower
from bf16lower_passes.declarations import LegalizeCpu
from compiled_hlo import CompiledModule

POLICY = Policy(matmul="all")
LARGE_OPERAND = 4096  # Elements. A matmul is large if both operands are.
MOST_OF_BY_HAND = 1.1
DEVICELESS_CUDNN = "--xla_gpu_cudnn_deviceless_compilation_mode=CUDNN_DEVICELESS_COMPILATION_ALWAYS"
GPU_SPEC = Path("../shared/corpus/gpu-specs/h100_sxm.txtpb")


def absent_devices(target: str, gpu_spec: Path, gpus: int = 4) -> Sequence[Any]:
    if target == "gpu":
        os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
        spec, topology = gpu_spec.read_text(), f"1x1x{gpus}"
        return get_topology_desc(platform="cuda", target_config=spec, topology=topology).devices
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        TPU_WORKER_HOSTNAMES="localhost",
    )
    # Only then does JAX write Pallas kernels in a version that the installed libtpu reads.
    cloud_tpu_init.running_in_cloud_tpu_vm = True
    return get_topology_desc("v5e:2x2", "tpu").devices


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
        if target == "gpu":
            most = MOST_OF_BY_HAND * by_hand.temporary_bytes
            yield f"temporary memory is {limit}", ours.temporary_bytes <= most
        if workload.limits_bytes:
            most = MOST_OF_BY_HAND * by_hand.accessed_bytes
            yield f"bytes accessed are {limit}", ours.accessed_bytes <= most


def row(name: str, ours: Figures, by_hand: Figures | None, f32: Figures) -> str:
    def three_ways(field: str) -> str:
        sizes = [getattr(each, field) / 2**20 if each else None for each in (f32, by_hand, ours)]
        text = " / ".join("–" if size is None else f"{size:,.1f}" for size in sizes)
        return f"{text} ({sizes[2] / sizes[1]:.2f}×)" if sizes[1] and sizes[2] else text

    cells = [
        name,
        f"{ours.bf16_matmuls} of {ours.large_matmuls}",
        str(ours.highest_matmuls),
        f"{ours.narrow_wire_bytes / 2**10:,.0f} / {ours.wide_wire_bytes / 2**10:,.0f}",
        f"{ours.truncated_elements:,}",
        three_ways("temporary_bytes"),
        three_ways("accessed_bytes"),
    ]
    return f"| {' | '.join(cells)} |"


HEADER = """\
| step | large matmuls in bf16 | `HIGHEST` | collectives, 16-bit / wider (KiB) \
| elements rounded stochastically | temporary memory (MiB) | bytes accessed (MiB) |
|---|---|---|---|---|---|---|"""


def check(target: str, name: str, mesh: Mesh, dump: Path | None) -> list[str]:
    """Print a workload's row, and return the checks that it fails."""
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
    print(row(name, ours, by_hand, figures("f32", workload.step, widened)), flush=True)
    results = checks(target, workload, lowered.report(*arguments), ours, by_hand)
    return [f"{name}: {claim}" for claim, holds in results if not holds]


def deviceless_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--gpu-spec", type=Path, default=GPU_SPEC, help="XLA's H100 description")
    parser.add_argument("--dump", type=Path, help="a folder for the optimized HLO")
    return parser


def exit_status(failed: Sequence[str]) -> int:
    """Print the claims that failed, too."""
    print("", *(f"FAILED {claim}" for claim in failed), sep="\n")
    print(f"{len(failed)} checks failed." if failed else "Every check holds.")
    return 1 if failed else 0


def check_offline(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Stop with a message unless a compile with no device can go ahead."""
    if options.target == "gpu" and not options.gpu_spec.is_file():
        parser.error(
            f"there is no H100 description at {options.gpu_spec}; pass XLA's h100_sxm.txtpb as "
            "--gpu-spec, or to make as GPU_SPEC."
        )
    if any(name != "lo" for _, name in socket.if_nameindex()):
        parser.error(
            "this process has a network, where libtpu would call a cloud metadata server; "
            "run it under `unshare -n`, as `make check-accelerators` does."
        )
    if options.dump:
        options.dump.mkdir(parents=True, exist_ok=True)


def allow_cudnn_attention(parser: argparse.ArgumentParser) -> None:
    """With no device, cuDNN still needs a flag and the driver's library."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        parser.error(
            "cuDNN needs libcuda.so.1; install conda-forge's cuda-compat, and pass its folder "
            "cuda-compat in LD_LIBRARY_PATH, or to make as CUDA_DRIVER."
        )
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {DEVICELESS_CUDNN}"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = deviceless_parser(__doc__)
    parser.add_argument("target", choices=["gpu", "tpu"])
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args(arguments)
    check_offline(parser, options)

    jax.config.update("jax_platforms", "cpu")
    devices = absent_devices(options.target, options.gpu_spec)
    mesh = Mesh(np.array(devices), ("data",))
    print(f"\n{len(devices)} × {devices[0].device_kind}, jax {jax.__version__}: compiled, not run.")
    print(f"Memory is f32 / bf16 by hand / decorated (against by hand).\n\n{HEADER}", flush=True)
    failed = [x for name in options.only for x in check(options.target, name, mesh, options.dump)]
    return exit_status(failed)


if __name__ == "__main__":
    sys.exit(main())
