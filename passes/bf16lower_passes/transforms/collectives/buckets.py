"""Gather sums into buckets that share an exchange, and reorder each block so that they can."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir.nodes import Block, Node
from bf16lower_passes.targets import Hardware
from bf16lower_passes.transforms.collectives.sums import Sum
from bf16lower_passes.transforms.collectives.wire_cost import BUCKET_BYTES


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
