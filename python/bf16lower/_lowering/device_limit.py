"""How much memory each device has, for `memory_budget="auto"` and for the check."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.errors import JaxRuntimeError

from bf16lower import _compat

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# What Python, the compiler and the data take of a machine's memory: the larger of these.
_RESERVED_BYTES, _RESERVED_SHARE = 2**30, 0.1


def device_limit(platform: str, device: Any, count: int) -> int | None:
    """For a program on `count` devices like `device`, if that is known. None for no limit.

    It is what the device has in all, and not what is free, so every run gets the same program.
    """
    if platform == "cpu":
        total = host_bytes()
        usable = max(total - max(_RESERVED_BYTES, _RESERVED_SHARE * total), total / 4)
        limit = int(usable) // min(count, jax.local_device_count("cpu"))
    else:
        limit = _stated_limit(device)
    if count > 1 and jax.process_count() > 1:
        limit = int(
            _compat.agree_across_processes(f"bf16lower/memory/{platform}/{count}", str(limit))
        )
    return limit or None


def _stated_limit(device: Any) -> int:
    """A device of another process tells nothing, so one of ours of that kind stands in."""
    kind = getattr(device, "device_kind", None)
    alike = (
        d for d in jax.local_devices() if d.platform != "cpu" and kind in (None, d.device_kind)
    )
    with contextlib.suppress(JaxRuntimeError, StopIteration):
        return int((next(alike).memory_stats() or {}).get("bytes_limit", 0))
    return 0


def host_bytes() -> int:
    """The machine's memory, or the least that this process's cgroups allow. 0 if none is known."""
    limits = [limit for _, limit in _cgroup_limits()]
    with contextlib.suppress(AttributeError, ValueError):  # Windows does not say.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(limits, default=0)


def free_host_bytes() -> float:
    import psutil  # Only here, so that a bare checkout runs on an accelerator with jax alone.

    free = [float(psutil.virtual_memory().available)]
    for folder, limit in _cgroup_limits():
        with contextlib.suppress(OSError, ValueError):
            used = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            free.append(limit - int(used.get("anon", used.get("total_rss", 0))))
    return min(free)


def _cgroup_limits() -> Iterator[tuple[Path, int]]:
    for file in _limit_files():
        with contextlib.suppress(OSError, ValueError):  # It may be missing, or say "max".
            yield file.parent, int(file.read_text())


def _limit_files() -> Iterator[Path]:
    """The files with the memory limits of our cgroup and its parents, in version 2 or 1."""
    with contextlib.suppress(OSError, ValueError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers == "" or "memory" in controllers.split(","):
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                own = Path(path.lstrip("/"))
                yield from (_CGROUPS / controllers / each / name for each in (own, *own.parents))
