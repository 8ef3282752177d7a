"""Compile masked and biased attention for an H100 or a TPU v5e, beside the expert's, and check it.

Run it through `make check-accelerators`, which takes the network away first.
"""

import re
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.harness import tables
from benchmarks.harness.compiled_hlo import CompiledModule
from benchmarks.harness.deviceless import (
    absent_devices,
    allow_cudnn_attention,
    check_offline,
    deviceless_parser,
)
from benchmarks.models.masked_attention import EXPERTS, SPELLINGS, Size, arguments, loss_with
from benchmarks.models.transformer import by_hand
from bf16lower import Policy, precision_lower

MOST_OF_THE_EXPERT = 1.1
KERNEL_CALL = re.compile(r'custom_call_target="(?:__cudnn\$fmha|tpu_custom_call)')


def placed(name: str, size: Size, devices: Sequence[Any]) -> Any:
    """With the batch sharded over `devices`."""
    mesh = Mesh(np.array(devices), ("data",))
    shapes = jax.eval_shape(lambda: arguments(size, has_bias=name == "biased"))
    specs = PartitionSpec(), PartitionSpec("data"), PartitionSpec("data")
    return tuple(
        jax.tree.map(lambda x, spec=spec: x.update(sharding=NamedSharding(mesh, spec)), tree)
        for tree, spec in zip(shapes, specs, strict=True)
    )


def fused(target: str, device: Any) -> list[str]:
    rows, failed, size = [["mask", "spelling", "layers fused", "temporary MiB"]], [], Size()
    for name, attend in EXPERTS[target].items():
        args = placed(name, size, [device])
        rival = jax.jit(jax.grad(by_hand(loss_with(attend)))).lower(*args).compile()
        theirs = rival.memory_analysis().temp_size_in_bytes
        for spelling, ours in SPELLINGS[name].items():
            step = precision_lower(jax.grad(loss_with(ours)))
            compiled = step.lower(*args).compile()
            mine = compiled.memory_analysis().temp_size_in_bytes
            count = [each.code for each in step.report(*args).decisions].count("attention-fused")
            memory = f"{theirs >> 20:,} / {mine >> 20:,} ({mine / theirs:.2f}×)"
            tables.add(rows, name, spelling, f"{count} of {size.layers}", memory)
            if count < size.layers or len(KERNEL_CALL.findall(compiled.as_text())) < 2 * count:
                failed.append(f"{name}, {spelling}: it is fused, forward and backward")
            if mine > MOST_OF_THE_EXPERT * theirs:
                failed.append(f"{name}, {spelling}: at most {MOST_OF_THE_EXPERT}× the memory")
    tables.show(rows, "memory is expert / decorated", tables.compiled_for(device.device_kind))
    return failed


def tiled(devices: Sequence[Any]) -> list[str]:
    """Loops that wait for the host, or for other devices, on each trip are slow."""
    rows, failed = [["tiled", "loops", "collectives, branches and uncounted loops in them"]], []
    for name in ("padded and causal", "biased"):
        loss = loss_with(SPELLINGS[name]["by hand"])
        step = precision_lower(jax.grad(loss), Policy(attention="tiled"))
        text = step.lower(*placed(name, Size(1, 32), devices)).compile().as_text()
        loops, stalls = CompiledModule(text).loops_and_stalls()
        tables.add(rows, name, str(loops), str(stalls))
        failed += [f"{name}: its tiles are counted loops"] * (not loops or stalls > 0)
    tables.show(rows, machine=tables.compiled_for(f"{len(devices)} × {devices[0].device_kind}"))
    return failed


def main(arguments: Sequence[str] | None = None) -> int:
    parser = deviceless_parser(__doc__)
    parser.add_argument("target", choices=EXPERTS)
    options = parser.parse_args(arguments)
    check_offline(parser, options)
    if options.target == "gpu":
        allow_cudnn_attention(parser)
    jax.config.update("jax_platforms", "cpu")
    devices = absent_devices(options.target, options.gpu_spec)
    return tables.exit_status(fused(options.target, devices[0]) + tiled(devices))


if __name__ == "__main__":
    sys.exit(main())
