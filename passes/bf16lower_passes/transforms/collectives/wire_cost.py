"""How a sum should travel, and the bytes that one device sends. docs/distributed.md derives it."""

from dataclasses import dataclass

import numpy as np

from bf16lower_passes.decisions import Reason
from bf16lower_passes.ir.op_table import HALF
from bf16lower_passes.ir.replica_groups import Groups
from bf16lower_passes.targets import Hardware

BUCKET_BYTES = 16 * 2**20  # On the wire, so twice that in f32.
# A smaller sum takes too little time to gain from pipelining, so on its own it is exchanged.
_LEAST_NATIVE_BYTES = 2**18
_FEWEST_NEIGHBOURS = 8  # Among CPUs, so many exchange shares however small they are.


def fan_out(elements: int, groups: Groups, hardware: Hardware) -> int:
    """How many neighbours exchange 16-bit shares of a sum directly. An f32 ring does the rest."""
    devices = groups.size
    counts = [count for count in range(1, devices + 1) if devices % count == 0]
    if hardware.node_size is None:
        limit = max(_FEWEST_NEIGHBOURS, 2 * elements // (hardware.smallest_message or 1))
        return max(count for count in counts if count <= limit)
    nodes = np.array(groups.rows) // hardware.node_size
    local = max(count for count in counts if not np.ptp(nodes.reshape(-1, count), axis=1).any())
    return 1 if hardware.is_torus and local < devices else local


@dataclass(frozen=True)
class SumSize:
    """The extent of one sum over devices."""

    elements: int  # That each device contributes.
    devices: int
    shards: int  # Of the total: 1 for an all-reduce, `devices` for a reduce-scatter.

    @property
    def copies(self) -> int:
        return self.devices // self.shards

    @property
    def share(self) -> int:
        """How many elements each device adds up, with padding."""
        return -(-self.elements // self.devices)

    def ring_bytes(self, item_bytes: int) -> int:
        return item_bytes * self.elements * (self.devices + self.copies - 2) // self.devices

    def exchange_bytes(self, neighbours: int) -> int:
        runs = self.devices // neighbours
        return self.share * (2 * runs * (neighbours - 1) + 4 * (runs - 1) + 2 * (self.copies - 1))


def is_native(size: SumSize, hardware: Hardware) -> bool:
    """Whether the target's own bf16 collective adds up a sum. Its error grows with the group."""
    return size.devices <= hardware.largest_native_sum and 2 * size.elements >= _LEAST_NATIVE_BYTES


def reason_not_to_exchange(
    size: SumSize, groups: Groups, dtype: str, hardware: Hardware
) -> Reason | None:
    """`dtype` is what the program sends, as written."""
    if is_native(size, hardware):
        text = f"it is 16 bits wide as written, and {size.devices} devices add little error"
        return Reason("already-narrow", text) if dtype in HALF else None
    neighbours = fan_out(size.elements, groups, hardware)
    if dtype in HALF:
        # The f32 addition is free where all are neighbours, or the wire would be f32.
        if neighbours == size.devices or not hardware.has_narrow_collectives:
            return None
        text = f"adding it in f32 over these {size.devices} devices would send more bytes"
        return Reason("already-narrow", text, "cast it to f32 first, if its sum needs the bits")
    if size.exchange_bytes(neighbours) < size.ring_bytes(4):
        return None
    if neighbours == 1 and size.copies == 1:
        text = f"an f32 ring is faster than an all-to-all over these {size.devices} devices"
    else:
        text = f"padding it for {size.devices} devices would cost more than 16 bits save"
    return Reason("no-gain", text)
