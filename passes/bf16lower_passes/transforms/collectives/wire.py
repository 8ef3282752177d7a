"""The ops that put values on a 16-bit wire, and add them up."""

import math
from collections.abc import Sequence

from jaxlib.mlir import ir

from bf16lower_passes.ir.builder import Builder
from bf16lower_passes.ir.nodes import Mark, Node, Place, Value, tensor, with_dtype
from bf16lower_passes.ir.op_table import HALF
from bf16lower_passes.ir.replica_groups import Groups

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
    builder.replace(node.output, decode(builder, place, moved.output, node.output.dtype))
    builder.erase(node)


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
    attributes = groups.attributes(name) | {Mark.WIRE.value: ir.BoolAttr.get(True)}
    attributes |= {key: _integer(number) for key, number in integers.items()}
    if name in ("all_reduce", "reduce_scatter"):
        return builder.create_combining(place, name, [value], shape, attributes)
    return builder.create(
        place, name, [value], [tensor(list(shape), value.dtype)], attributes
    ).output


def _integer(number: int) -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), number)
