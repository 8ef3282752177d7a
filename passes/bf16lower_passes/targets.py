"""The kinds of hardware that the passes tell apart."""

import functools
from pathlib import Path
from typing import Literal, get_args

from bf16lower_passes.policy import suggest

Target = Literal["cpu", "cpu-bf16", "gpu", "tpu"]
TARGETS: tuple[Target, ...] = get_args(Target)
ACCELERATORS = ("gpu", "tpu")

_BF16_DOT_FLAGS = {"avx512_bf16", "amx_bf16"}


def check_target(target: object) -> None:
    if target not in TARGETS:
        raise ValueError(f"There is no target {target!r}; {suggest(target, TARGETS)}.")


def detect_target(platform: str) -> Target:
    """The target for one of JAX's lowering platforms."""
    if platform == "cpu":
        return "cpu-bf16" if _host_has_bf16_dots() else "cpu"
    return "tpu" if platform == "tpu" else "gpu"


@functools.cache
def _host_has_bf16_dots() -> bool:
    try:
        return not _BF16_DOT_FLAGS.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return False
