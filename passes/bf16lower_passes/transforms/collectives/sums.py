"""Sums over devices that are to go on the 16-bit wire, whether the program or XLA asks for them."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir import shardings
from bf16lower_passes.ir.nodes import Block, Node, Place, Value
from bf16lower_passes.ir.replica_groups import Groups
from bf16lower_passes.ir.shardings import Dims, Mesh, Shape
from bf16lower_passes.targets import Hardware
from bf16lower_passes.transforms.collectives.wire import (
    BUCKET_BYTES,
    Cuts,
    Exchange,
    SumSize,
    native_sum,
)


@dataclass(frozen=True)
class Summand:
    """What each device contributes on behalf of one op."""

    source: Node
    value: Value
    shape: Shape  # On one device.
    dims: Dims = ()  # The sharding of `value`, where there is a mesh.
    transposes: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True, eq=False)
class Sum:
    """A total over a group of devices."""

    nodes: tuple[Node, ...]  # The ops that it replaces, in order. The last gives the total.
    terms: tuple[Summand, ...]
    groups: Groups
    cuts: Cuts = ()
    mesh: Mesh | None = None  # None where the program itself works on one device's shards.
    dims: Dims = ()  # The sharding of the total.
    varying: frozenset[str] = frozenset()  # The mesh axes along which the terms may differ.

    @property
    def node(self) -> Node:
        return self.nodes[-1]

    @property
    def size(self) -> SumSize:
        shards = math.prod(count for _, count in self.cuts)
        return SumSize(math.prod(self.terms[0].shape), self.groups.size, shards)

    @property
    def route(self) -> tuple[object, ...]:
        """Sums with equal routes can share an exchange.

        A total that is replicated along an axis cannot share with one that is not: its copies
        would be rounded with different noise.
        """
        return (self.groups, self.size.shards, self.mesh, self.varying, self.node.output.dtype)

    def followed_by(self, node: Node) -> Sum:
        """This sum, up to the transpose or sharding constraint that reads it."""
        longer = dataclasses.replace(self, nodes=(*self.nodes, node))
        if node.name != "transpose":
            return longer
        order = tuple(node.attribute("permutation"))
        terms = (dataclasses.replace(t, transposes=(*t.transposes, order)) for t in self.terms)
        return dataclasses.replace(
            longer,
            terms=tuple(terms),
            cuts=tuple((order.index(axis), count) for axis, count in self.cuts),
            dims=self.dims and tuple(self.dims[axis] for axis in order),
        )


def merge_added(sums: Sequence[Sum]) -> list[Sum]:
    """Sums that are only added to each other travel as one, as a tied weight's gradients do."""
    merged = dict.fromkeys(sums)
    waiting: dict[Node, tuple[Sum, Sum]] = {}  # For an add, the sum that reached it, and how.
    for start in sums:
        reached = start
        while len(users := reached.node.output.users) == 1 and users[0].block is start.node.block:
            (user,) = users
            if user.name == "transpose" or user.name in shardings.CONSTRAINTS:
                reached = reached.followed_by(user)
                continue
            if user.name != "add":
                break
            other_start, other = waiting.setdefault(user, (start, reached))
            if other is reached or _layout(other) != _layout(reached):
                break
            del merged[start], merged[other_start]
            start = reached = dataclasses.replace(
                other, nodes=(*other.nodes, *reached.nodes, user), terms=other.terms + reached.terms
            )
            merged[start] = None
    return list(merged)


def _layout(total: Sum) -> tuple[object, ...]:
    return (total.route, total.cuts, total.dims)


def replace_by_exchange(
    program: Program, bucket: Sequence[Sum], neighbours: int, as_integers: bool
) -> None:
    """The operands of the whole bucket must be ready before the op of its first sum."""
    groups, dtype = bucket[0].groups, bucket[0].node.output.dtype

    def send(place: Place, arrays: list[tuple[Value, Cuts]]) -> list[Value]:
        return Exchange(program, place, groups, neighbours, dtype, as_integers).totals(arrays)

    _replace(program, bucket, send)


def replace_by_native(program: Program, total: Sum) -> None:
    """Sum with XLA's own 16-bit collective. That needs no bucket, since XLA combines them."""

    def send(place: Place, arrays: list[tuple[Value, Cuts]]) -> list[Value]:
        ((array, cuts),) = arrays
        narrow = native_sum(program, place, array, total.groups, cuts)
        return [program.convert(place, narrow, total.node.output.dtype)]

    _replace(program, [total], send)


def _replace(
    program: Program,
    bucket: Sequence[Sum],
    send: Callable[[Place, list[tuple[Value, Cuts]]], list[Value]],
) -> None:
    first = bucket[0]
    terms = [term for total in bucket for term in total.terms]

    def exchange(place: Place, shards: list[Value]) -> list[Value]:
        remaining = iter(shards)
        arrays = [
            (_add_terms(program, place, [(t, next(remaining)) for t in total.terms]), total.cuts)
            for total in bucket
        ]
        return send(place, arrays)

    place = Place.before(first.node)
    if first.mesh is None:
        results = exchange(place, [term.value for term in terms])
    else:
        inputs = [(term.value, term.dims) for term in terms]
        outputs = [(t.node.output.shape, t.node.output.dtype, t.dims) for t in bucket]
        results = shardings.on_each_device(program, place, first.mesh, inputs, outputs, exchange)
    for total, result in zip(bucket, results, strict=True):
        program.replace(total.node.output, result)
        operands = [value for term in total.terms for value in term.source.inputs]
        for node in reversed(total.nodes):
            program.erase(node)
        program.erase_unused(operands)


def _add_terms(program: Program, place: Place, terms: Sequence[tuple[Summand, Value]]) -> Value:
    arranged = []
    for term, shard in terms:
        shard = program.reshape(place, shard, term.shape)
        for order in term.transposes:
            shard = program.transpose(place, shard, order)
        arranged.append(program.convert(place, shard, "f32") if len(terms) > 1 else shard)
    total, *others = arranged
    for other in others:
        total = program.apply(place, "add", total, other)
    return total


# Gather sums into buckets that share an exchange, and reorder each block so that they can.


@dataclass(eq=False)
class _Bucket:
    sums: list[Sum] = field(default_factory=list)
    bytes: int = 0
    dependents: list[Node] = field(default_factory=list)  # In their order in the block.


def form_buckets(program: Program, sums: Sequence[Sum], hardware: Hardware) -> list[list[Sum]]:
    """Afterwards a bucket's ops are adjacent, and a bucket comes after those that it reads."""
    return _bucketed(program, sums, hardware) or [[total] for total in sums]


@exact(Rewrite.BUCKETS)
def _bucketed(program: Program, sums: Sequence[Sum], hardware: Hardware) -> list[list[Sum]]:
    by_block: dict[Block, list[Sum]] = defaultdict(list)
    for total in sums:
        by_block[total.node.block].append(total)
    buckets = []
    for block, members in by_block.items():
        buckets += (
            [members] if len(members) == 1 else _Scheduler(program, block, hardware).run(members)
        )
    return buckets


class _Scheduler:
    """Walks a block once. A sum waits in an open bucket, and so does whatever reads it, until the
    bucket is full or another sum needs its result."""

    def __init__(self, program: Program, block: Block, hardware: Hardware) -> None:
        self._program, self._block, self._hardware = program, block, hardware
        self._open: dict[object, _Bucket] = {}
        self._waits_for: dict[Node, set[_Bucket]] = defaultdict(set)
        self._closed: list[list[Sum]] = []

    def run(self, sums: Sequence[Sum]) -> list[list[Sum]]:
        by_node = {total.node: total for total in sums}
        for node in self._program.ops_of(self._block):
            if node in by_node:
                self._close(self._waits_for[node], node)
                self._add(by_node[node])
            elif node is self._block.terminator:
                self._close(self._open.values(), node)
            elif node.has_effect and self._open:
                self._close(self._open.values(), node)  # Effects keep their order.
            elif awaited := self._waits_for[node].intersection(self._open.values()):
                self._waits_for[node] = awaited
                for bucket in awaited:
                    bucket.dependents.append(node)
                self._make_readers_wait(node, awaited)
        return self._closed

    def _add(self, total: Sum) -> None:
        size = 2 * total.size.elements
        travels_alone = size > (self._hardware.largest_bucketed or size)
        route = total if travels_alone else total.route
        if route in self._open and self._open[route].bytes + size > BUCKET_BYTES:
            self._close([self._open[route]], total.node)
        bucket = self._open.setdefault(route, _Bucket())
        bucket.sums.append(total)
        bucket.bytes += size
        self._make_readers_wait(total.node, {bucket})

    def _close(self, buckets: Iterable[_Bucket], cursor: Node) -> None:
        closing = set(buckets)
        for route, bucket in list(self._open.items()):
            if bucket not in closing:
                continue
            del self._open[route]
            self._closed.append(bucket.sums)
            for total in bucket.sums:
                self._program.move_before(total.node, cursor)
            for node in bucket.dependents:
                self._waits_for[node].discard(bucket)
                if not self._waits_for[node]:
                    self._program.move_before(node, cursor)

    def _make_readers_wait(self, node: Node, buckets: set[_Bucket]) -> None:
        for reader in self._program.ops_reading(node):
            self._waits_for[reader] |= buckets
