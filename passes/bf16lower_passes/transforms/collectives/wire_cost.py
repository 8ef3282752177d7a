"""How a sum should travel, and the bytes that one device sends. docs/distributed.md derives it."""

from dataclasses import dataclass

from bf16lower_passes.decisions import Reason
from bf16lower_passes.ir.op_table import HALF
from bf16lower_passes.targets import Hardware

BUCKET_BYTES = 16 * 2**20  # On the wire, so twice that in f32.
NEIGHBOURHOOD = 8  # The GPUs of one node, or the TPUs of one host.


def fan_out(elements: int, devices: int, hardware: Hardware) -> int:
    """How many neighbours exchange 16-bit shares of a sum directly. An f32 ring does the rest."""
    if devices <= NEIGHBOURHOOD:
        return devices
    if hardware.is_torus:
        return 1
    limit = NEIGHBOURHOOD
    if hardware.smallest_message:
        limit = max(limit, 2 * elements // hardware.smallest_message)
    return max(count for count in range(1, min(limit, devices) + 1) if devices % count == 0)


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


def reason_not_to_exchange(size: SumSize, dtype: str, hardware: Hardware) -> Reason | None:
    if dtype in HALF:
        return None  # It is done for the f32 addition, whatever it costs.
    neighbours = fan_out(size.elements, size.devices, hardware)
    if size.exchange_bytes(neighbours) < size.ring_bytes(4):
        return None
    if neighbours == 1 and size.copies == 1:
        text = f"an f32 ring is faster than an all-to-all over these {size.devices} devices"
    else:
        text = f"padding it for {size.devices} devices would cost more than 16 bits save"
    return Reason("no-gain", text)
