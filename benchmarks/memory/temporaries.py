"""Temporary memory of each workload, as compiled for one target: lowered, beside f32.

Exits with 1 if a workload needs more than f32 does, or if the report's estimate is a quarter off.
A GPU or TPU need not be present: run it
through `make check-memory`, which takes the network away first.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.harness import tables
from benchmarks.harness.deviceless import (
    GPU_SPEC,
    absent_devices,
    allow_cudnn_attention,
    check_offline,
)
from benchmarks.models.transformer import OPTIMIZER, train_step
from benchmarks.models.workloads import WORKLOADS, Workload
from bf16lower import precision_lower, to_bf16

SMALLEST_JUDGED, LARGEST_ERROR = 50 * 2**20, 0.25


def temporary_bytes(
    workload: Workload, jit: Callable[..., Any], in_bf16: bool, device: Any
) -> tuple[int, int]:
    """By the compiler's count, and by the report's estimate if there is one."""

    def arguments() -> Any:
        stored, params = to_bf16 if in_bf16 else lambda tree: tree, workload.params
        first = (
            (params, OPTIMIZER.init(params)) if workload.cache is None else (workload.cache, params)
        )
        return *stored(first), *workload.batch

    if workload.cache is None:
        step = jit(train_step(workload.model), donate_argnums=(0, 1))
    else:
        step = jit(workload.model, donate_argnums=0)
    sharding = NamedSharding(Mesh(np.array([device]), ("data",)), PartitionSpec())
    shapes = jax.tree.map(lambda x: x.update(sharding=sharding), jax.eval_shape(arguments))
    counted = int(step.lower(*shapes).compile().memory_analysis().temp_size_in_bytes)
    return counted, counted if jit is jax.jit else step.report(*shapes).memory.temporaries


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=["cpu", "cpu-bf16", "gpu", "tpu"])
    parser.add_argument("--gpu-spec", type=Path, default=GPU_SPEC, help="XLA's H100 description")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.set_defaults(dump=None)
    options = parser.parse_args(arguments)
    jax.config.update("jax_platforms", "cpu")
    if options.target == "gpu":
        allow_cudnn_attention(parser)
    if options.target in ("gpu", "tpu"):
        check_offline(parser, options)
        device = absent_devices(options.target, options.gpu_spec)[0]
    else:
        device = jax.devices()[0]

    def lowered(fun: Callable[..., Any], **jit_options: Any) -> Any:
        return precision_lower(fun, target=options.target, **jit_options)

    rows, larger = [["workload", "f32, MiB", "lowered, MiB", "ratio", "estimate"]], []
    misjudged = []
    for name in options.only:
        workload = WORKLOADS[name]()
        plain, _ = temporary_bytes(workload, jax.jit, False, device)
        ours, estimate = temporary_bytes(workload, lowered, workload.in_bf16, device)
        sizes = (f"{size / 2**20:,.2f}" for size in (plain, ours))
        accuracy = f"{estimate / ours:.2f}×" if ours > SMALLEST_JUDGED else "–"
        tables.add(rows, name, *sizes, f"{ours / plain:.2f}×" if plain else "–", accuracy)
        misjudged += [name] * (ours > SMALLEST_JUDGED and abs(estimate / ours - 1) > LARGEST_ERROR)
        larger += [name] * (ours > plain)
    tables.show(rows, machine=tables.compiled_for(options.target))
    failed = [f"{name}: needs no more than f32" for name in larger]
    failed += [f"{name}: the estimate is within a quarter" for name in misjudged]
    return tables.exit_status(failed)


if __name__ == "__main__":
    sys.exit(main())
