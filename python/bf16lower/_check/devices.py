"""The devices that a program runs on: their free memory, and agreement between their processes."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

_CGROUP = Path("/sys/fs/cgroup")


class Devices:
    def __init__(self, devices: Sequence[Any]) -> None:
        self._all = sorted(devices, key=lambda device: device.id)
        self._local = [d for d in self._all if d.process_index == jax.process_index()]

    def free_bytes(self) -> float:
        """On the fullest device of this process."""
        return min(map(self._free_on, self._local))

    def total(self, numbers: Sequence[Any]) -> np.ndarray:
        """The sum over the processes, with the same bits in each. All of them must ask."""
        own = np.asarray(numbers, np.float64)
        if len(self._local) == len(self._all):
            return own
        # As raw words, since f64 may be switched off.
        words = np.ascontiguousarray(own).reshape(1, -1).view(np.uint32)
        mesh = jax.sharding.Mesh(np.array(self._all), "devices")
        with jax.set_mesh(None):
            rows = [jax.device_put(words * (d is self._local[0]), d) for d in self._local]
            shape, sharding = (
                (len(self._all), words.size),
                jax.NamedSharding(mesh, jax.P("devices")),
            )
            table = jax.make_array_from_single_device_arrays(shape, sharding, rows)
            gathered = jax.jit(_same, out_shardings=jax.NamedSharding(mesh, jax.P()))(table)
        parts = np.array(gathered.addressable_data(0)).view(np.float64)
        return parts.sum(0).reshape(own.shape)  # type: ignore[no-any-return]

    def any(self, flag: bool) -> bool:
        return bool(self.total([flag])[0])

    def _free_on(self, device: Any) -> float:
        statistics = device.memory_stats() or {}
        if device.platform != "cpu" and "bytes_limit" in statistics:
            return float(statistics["bytes_limit"] - statistics["bytes_in_use"])
        return free_host_bytes() / len(self._local)


def free_host_bytes() -> float:
    import psutil  # Only here, so that a bare checkout runs on an accelerator with jax alone.

    free = float(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # A container may have a limit of its own.
        limit = int((_CGROUP / "memory.max").read_text())
        statistics = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        free = min(free, limit - int(statistics.get("anon", 0)))
    return free


def _same(x: jax.Array) -> jax.Array:
    return x
