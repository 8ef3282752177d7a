"""Which kind of hardware a program is being lowered for, and what that allows."""

import os
from collections.abc import Sequence
from typing import Any

import jax
from jaxlib.mlir import ir

from bf16lower import _compat
from bf16lower._lowering.device_limit import device_limit
from bf16lower._lowering.marks import Settings
from bf16lower_passes.ir.replica_groups import device_counts
from bf16lower_passes.targets import HARDWARE, Target, detect_target, has_early_cpu_backend


class Surroundings:
    """Of the whole program's `module`. `devices` are those that it names, real or abstract.

    Attributes:
        runs_here: it may call kernels that work only on a machine like this one.
    """

    def __init__(
        self, module: ir.Module, platform: str, devices: Sequence[Any], parameters: Any
    ) -> None:
        self._platform, self._device = platform, next(filter(None, devices), None)
        with module.context:
            self._count = max(device_counts(module))
        # Processes must compile the same program, and each knows only its own CPU.
        is_mixed = platform == "cpu" and self._count > 1 and jax.process_count() > 1
        self.is_export = _compat.is_for_export(parameters)
        self.runs_here = not (self.is_export or is_mixed or platform == "rocm")  # It has no cuDNN.
        self.target: Target = "cpu" if is_mixed else _target_of(platform, devices)

    def limit(self, settings: Settings) -> int | None:
        """The memory of each device. There is none for what is to run elsewhere."""
        is_preview = settings.target is not None and HARDWARE[settings.target].is_accelerator
        if self.is_export or (is_preview and self._platform == "cpu"):
            return None
        return device_limit(self._platform, self._device, self._count)


def _target_of(platform: str, devices: Sequence[Any]) -> Target:
    if platform == "cpu":
        return detect_target(platform)
    known = (*devices, jax.sharding.get_abstract_mesh().abstract_device, *jax.local_devices())
    return detect_target(platform, next((d for d in known if d and d.device_kind != "cpu"), None))


def compiler_options(target: Target) -> dict[str, Any]:
    """For a program that we have changed. XLA's default spares older CPUs a lower clock."""
    name, bits = "xla_cpu_prefer_vector_width", HARDWARE[target].vector_bits
    return {name: bits} if bits and name not in os.environ.get("XLA_FLAGS", "") else {}


def options_for_barriers(platform: str) -> dict[str, Any]:
    """An early CPU backend would drop the barriers, and merge each recomputed op with its first."""
    is_needed = platform == "cpu" and has_early_cpu_backend()
    return {"xla_disable_hlo_passes": "cse_barrier_expander"} if is_needed else {}
