"""The devices that a program runs on: their free memory, and agreement between their processes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bf16lower._lowering.device_limit import free_host_bytes


class Devices:
    """The devices of one program, in its order. All their processes must make the same calls."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self._all = list(devices)
        self._local = [d for d in self._all if d.process_index == jax.process_index()]
        self.count, self.platform = len(self._all), str(self._all[0].platform)
        self.processes = frozenset(device.process_index for device in self._all)
        self.are_shared = len(self._local) < len(self._all)  # With other processes.

    def on_host(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        """Copies of small arrays. A view would keep a CPU's buffer from being donated."""
        apart = {n: x for n, x in enumerate(arrays) if not _is_at_hand(x)}
        with jax.transfer_guard("allow"):
            gathered = self._gathered(apart) if apart else {}
            return [np.array(gathered.get(n, x)) for n, x in enumerate(arrays)]

    def free_bytes(self) -> float:
        """On the fullest device of this process."""
        return min(map(self._free_on, self._local))

    def any(self, flag: bool) -> bool:
        """Whether it holds in some process."""
        return bool(self.largest(flag))

    def largest(self, number: int) -> int:
        """Of those that the processes give."""
        if not self.are_shared:
            return number
        with jax.transfer_guard("allow"):
            sharding, own = jax.NamedSharding(self._mesh(), jax.P("devices")), np.int32([number])
            numbers = jax.make_array_from_callback((self.count,), sharding, lambda _: own)
        return int(self.on_host([numbers])[0].max())

    def _mesh(self) -> jax.sharding.Mesh:
        return jax.sharding.Mesh(np.array(self._all), "devices")

    def _gathered(self, arrays: Any) -> Any:
        with jax.set_mesh(None):
            return jax.jit(_same, out_shardings=jax.NamedSharding(self._mesh(), jax.P()))(arrays)

    def _free_on(self, device: Any) -> float:
        if device.platform == "cpu":
            return free_host_bytes() / len(self._local)
        try:
            statistics = device.memory_stats() or {}
        except jax.errors.JaxRuntimeError:
            statistics = {}
        # If it does not say, the reference is tried. Running out of memory does no harm.
        return float(statistics.get("bytes_limit", math.inf) - statistics.get("bytes_in_use", 0))


def _is_at_hand(array: Any) -> bool:
    return (
        not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated
    )


def _same(x: Any) -> Any:
    return x
