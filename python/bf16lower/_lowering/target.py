"""Which kind of hardware a program is being lowered for."""

import os
from collections.abc import Sequence
from typing import Any

import jax
from jaxlib.mlir import ir

from bf16lower import _compat
from bf16lower._lowering.device_limit import device_limit
from bf16lower_passes.ir.replica_groups import device_counts
from bf16lower_passes.targets import HARDWARE, Target, detect_target, has_early_cpu_backend


def target_for(module: ir.Module, platform: str, devices: Sequence[Any]) -> Target:
    """`devices` are those that the program names, real or abstract."""
    if platform == "cpu":
        return "cpu" if _is_shared(module) else detect_target(platform)
    known = (*devices, jax.sharding.get_abstract_mesh().abstract_device, *jax.local_devices())
    return detect_target(platform, next((d for d in known if d and d.device_kind != "cpu"), None))


def runs_here(module: ir.Module, platform: str, lowering_parameters: Any) -> bool:
    """Whether the program may call kernels that work only on a machine like this one."""
    is_mixed = platform == "cpu" and _is_shared(module)
    return _compat.runs_vendor_kernels(platform, lowering_parameters) and not is_mixed


def compiler_options(target: Target) -> dict[str, Any]:
    """For a program that we have changed. XLA's default spares older CPUs a lower clock."""
    name, bits = "xla_cpu_prefer_vector_width", HARDWARE[target].vector_bits
    return {name: bits} if bits and name not in os.environ.get("XLA_FLAGS", "") else {}


def options_for_barriers(platform: str) -> dict[str, Any]:
    """An early CPU backend would drop the barriers, and merge each recomputed op with its first."""
    is_needed = platform == "cpu" and has_early_cpu_backend()
    return {"xla_disable_hlo_passes": "cse_barrier_expander"} if is_needed else {}


def limit_for(
    module: ir.Module,
    platform: str,
    devices: Sequence[Any],
    lowering_parameters: Any,
    chosen: Target | None,
) -> int | None:
    """The memory of each device. There is none for what is `chosen` or exported for elsewhere."""
    is_preview = platform == "cpu" and chosen is not None and HARDWARE[chosen].is_accelerator
    if is_preview or _compat.is_for_export(lowering_parameters):
        return None
    return device_limit(platform, next(filter(None, devices), None), max(device_counts(module)))


def _is_shared(module: ir.Module) -> bool:
    """Processes must compile the same program, and each knows only its own CPU."""
    return max(device_counts(module)) > 1 and jax.process_count() > 1
