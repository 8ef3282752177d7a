"""The devices that a program runs on: their free memory, and agreement between their processes."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from bf16lower._lowering.device_limit import free_host_bytes
from bf16lower_passes.judge import Holder


class Devices(Holder):
    """One program's, in all processes."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self._all = sorted(devices, key=lambda device: device.id)
        self._local = [d for d in self._all if d.process_index == jax.process_index()]
        self.are_shared = len(self._local) < len(self._all)  # With other processes.

    def parts(self, *arrays: Any) -> Iterator[list[np.ndarray]]:
        if getattr(arrays[0], "is_fully_addressable", True):
            yield from super().parts(*arrays)
            return
        alike = [jax.device_put(array, arrays[0].sharding) for array in arrays]
        for shards in zip(*(array.addressable_shards for array in alike), strict=True):
            if shards[0].replica_id == 0:
                yield [np.asarray(shard.data) for shard in shards]

    def free_bytes(self) -> float:
        """On the fullest device of this process."""
        return min(map(self._free_on, self._local))

    def total(self, numbers: Sequence[Any]) -> np.ndarray:
        """The sum over the processes, with the same bits in each. All of them must ask."""
        own = np.asarray(numbers, np.float64)
        if not self.are_shared:
            return own
        # As raw words, since f64 may be switched off.
        words = np.ascontiguousarray(own).reshape(1, -1).view(np.uint32)
        mesh = jax.sharding.Mesh(np.array(self._all), "devices")
        with jax.set_mesh(None):
            rows = [jax.device_put(words * (d is self._local[0]), d) for d in self._local]
            shape, sharding = (mesh.size, words.size), jax.NamedSharding(mesh, jax.P("devices"))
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


def _same(x: jax.Array) -> jax.Array:
    return x
