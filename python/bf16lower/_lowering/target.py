"""Which kind of hardware a program is being lowered for."""

from collections.abc import Sequence
from typing import Any

import jax
from jaxlib.mlir import ir

from bf16lower_passes.ir.replica_groups import device_counts
from bf16lower_passes.targets import Target, detect_target


def target_for(module: ir.Module, platform: str, devices: Sequence[Any]) -> Target:
    """`devices` are those that the program names, real or abstract."""
    if platform == "cpu":
        # Processes must compile the same program, and each knows only its own CPU.
        is_shared = max(device_counts(module)) > 1 and jax.process_count() > 1
        return "cpu" if is_shared else detect_target(platform)
    known = (*devices, jax.sharding.get_abstract_mesh().abstract_device, *jax.local_devices())
    return detect_target(platform, next((d for d in known if d and d.device_kind != "cpu"), None))
