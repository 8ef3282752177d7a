"""The ops that put values on a 16-bit wire, and add them up."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bf16lower_passes.decisions import Reason
from bf16lower_passes.ir.builder import Builder
from bf16lower_passes.ir.nodes import Mark, Node, Place, Value, with_dtype
from bf16lower_passes.ir.op_table import HALF
from bf16lower_passes.ir.replica_groups import Groups
from bf16lower_passes.targets import Hardware

# XLA's CPU backend would promote a collective of 16-bit floats to f32.
WIRE = "ui16"


# The dimensions that a reduce-scatter cuts, each with its count, in the order of the group.
Cuts = tuple[tuple[int, int], ...]


def wire_float(dtype: str) -> str:
    return dtype if dtype in HALF else "bf16"


def encode(builder: Builder, place: Place, value: Value, as_integers: bool) -> Value:
    narrow = builder.convert(place, value, wire_float(value.dtype))
    return builder.bitcast(place, narrow, WIRE) if as_integers else narrow


def decode(builder: Builder, place: Place, bits: Value, dtype: str) -> Value:
    value = builder.bitcast(place, bits, wire_float(dtype)) if bits.dtype == WIRE else bits
    return builder.convert(place, value, dtype)


def move_encoded(builder: Builder, node: Node, as_integers: bool) -> None:
    """Make an all-gather, all-to-all or permute of one operand move 16 bits an element."""
    place = Place.before(node)
    bits = encode(builder, place, node.inputs[0], as_integers)
    moved = builder.clone(place, node, [bits], [with_dtype(node.output, bits.dtype)])
    builder.mark(moved, Mark.WIRE)
    builder.replace_op(node, decode(builder, place, moved.output, node.output.dtype))


def native_sum(builder: Builder, place: Place, value: Value, groups: Groups, cuts: Cuts) -> Value:
    """The total in bf16: a reduce-scatter for each cut, and an all-reduce among the copies."""
    value = builder.convert(place, value, "bf16")
    for axis, count in cuts:
        copies = groups.size // count
        shape = [size // count if n == axis else size for n, size in enumerate(value.shape)]
        among = groups.across(copies)
        value = _collective(
            builder, place, "reduce_scatter", value, shape, among, scatter_dimension=axis
        )
        groups = groups.neighbours(copies)
    if groups.size > 1:
        value = _collective(builder, place, "all_reduce", value, value.shape, groups)
    return value


class Exchange:
    """Sums several arrays over a group at once.

    Each array is laid out with a row for each device. An all-to-all brings a device its row from
    all of its neighbours, and it adds them in f32. If the group has several runs of neighbours,
    an f32 reduce-scatter adds the runs. An all-gather then brings the rows back together.
    """

    def __init__(
        self,
        builder: Builder,
        place: Place,
        groups: Groups,
        neighbours: int,
        dtype: str,
        as_integers: bool,
    ) -> None:
        self._builder, self._place, self._as_integers = builder, place, as_integers
        self._groups, self._neighbours, self._dtype = groups, neighbours, dtype

    def totals(self, arrays: Sequence[tuple[Value, Cuts]]) -> list[Value]:
        """The arrays are all cut into the same number of shards."""
        builder, place, dtype = self._builder, self._place, self._dtype
        copies = self._groups.size // math.prod(count for _, count in arrays[0][1])
        first, devices = arrays[0][0], self._groups.size
        is_whole = len(arrays) == 1 and copies == devices > 1
        # Flattening is a copy on a TPU, so an array on its own is cut along its first axis.
        if keeps_shape := is_whole and len(first.shape) > 1 and first.shape[0] % devices == 0:
            share = (first.shape[0] // devices, *first.shape[1:])
            tables = [builder.reshape(place, self._outgoing(first), (devices, *share))]
        else:
            tables = [self._rows(self._outgoing(value), cuts) for value, cuts in arrays]
        totals = self._add_rows(builder.concatenate(place, tables, 1), dtype)
        if copies > 1:
            bits = self._encode(totals)
            groups = self._groups.neighbours(copies)
            stacked = (copies, *bits.shape[1:])
            totals = self._collective("all_gather", bits, stacked, groups, all_gather_dim=0)
        if keeps_shape:
            return [decode(builder, place, builder.reshape(place, totals, first.shape), dtype)]
        results, start = [], 0
        for table, (value, cuts) in zip(tables, arrays, strict=True):
            counts = dict(cuts)
            shape = tuple(size // counts.get(axis, 1) for axis, size in enumerate(value.shape))
            columns = builder.slice(place, totals, 1, start, table.shape[1])
            start += table.shape[1]
            flat = builder.reshape(place, columns, (1, columns.size))
            shard = builder.reshape(
                place, builder.slice(place, flat, 1, 0, math.prod(shape)), shape
            )
            results.append(decode(builder, place, shard, dtype))
        return results

    def _outgoing(self, value: Value) -> Value:
        if self._neighbours == 1:
            return self._builder.convert(self._place, value, "f32")
        return self._encode(value)

    def _encode(self, value: Value) -> Value:
        narrow = self._builder.convert(self._place, value, wire_float(self._dtype))
        return encode(self._builder, self._place, narrow, self._as_integers)

    def _rows(self, value: Value, cuts: Cuts) -> Value:
        builder, place = self._builder, self._place
        if any(axis for axis, _ in cuts):
            counts = dict(cuts)
            pairs = [(counts.get(a, 1), n // counts.get(a, 1)) for a, n in enumerate(value.shape)]
            value = builder.reshape(place, value, [size for pair in pairs for size in pair])
            leading = [2 * axis for axis, _ in cuts]
            rest = [axis for axis in range(len(value.shape)) if axis not in leading]
            value = builder.transpose(place, value, leading + rest)
        devices, shards = self._groups.size, math.prod(count for _, count in cuts)
        share = -(-value.size // devices)
        if padding := (share * devices - value.size) // shards:
            value = builder.reshape(place, value, (shards, value.size // shards))
            value = builder.pad(place, value, builder.zeros(place, (), value.dtype), 1, 0, padding)
        return builder.reshape(place, value, (devices, share))

    def _add_rows(self, table: Value, dtype: str) -> Value:
        """The f32 sum, over the group, of this device's row."""
        builder, place, neighbours = self._builder, self._place, self._neighbours
        runs, share = self._groups.size // neighbours, table.shape[1:]
        if neighbours > 1:
            axis = int(runs > 1)
            table = builder.reshape(place, table, [runs] * axis + [neighbours, *share])
            received = self._collective(
                "all_to_all",
                table,
                table.shape,
                self._groups.neighbours(neighbours),
                split_dimension=axis,
                concat_dimension=axis,
                split_count=neighbours,
            )
            wide = builder.convert(place, decode(builder, place, received, dtype), "f32")
            total = builder.reduce(place, wide, builder.zeros(place, (), "f32"), axis)
            table = builder.reshape(place, total, (runs, *share))
        if runs > 1:
            groups = self._groups.across(neighbours)
            return self._collective(
                "reduce_scatter", table, (1, *share), groups, scatter_dimension=0
            )
        return table

    def _collective(
        self, name: str, value: Value, shape: Sequence[int], groups: Groups, **integers: int
    ) -> Value:
        return _collective(self._builder, self._place, name, value, shape, groups, **integers)


def _collective(
    builder: Builder,
    place: Place,
    name: str,
    value: Value,
    shape: Sequence[int],
    groups: Groups,
    **integers: int,
) -> Value:
    attributes = groups.attributes(name) | {Mark.WIRE.value: True} | integers
    if name in ("all_reduce", "reduce_scatter"):
        return builder.create_combining(place, name, [value], shape, attributes)
    return builder.shaped(place, name, [value], shape, **attributes)


# How a sum should travel, and the bytes that one device sends. docs/distributed.md derives it.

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


def reason_to_leave_sum(
    size: SumSize, groups: Groups, dtype: str, hardware: Hardware
) -> Reason | None:
    """Why a sum that sends `dtype` stays as written. None if it is to be native, or exchanged."""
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
