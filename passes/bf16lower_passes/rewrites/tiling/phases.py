"""Divide a region's results among loops: one for the forward pass, and one for the backward."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.rewrites.tiling.region import Region

_FARTHEST = 1000  # In ops. A result beyond this gets another loop, and so the search is short.


@dataclass(frozen=True)
class Phase:
    """Results that one loop can compute, since none needs the whole of another."""

    results: list[Value]
    followers: list[Node]  # The ops before the last result that need an earlier one.


def phases(program: Program, region: Region) -> Iterator[Phase]:
    """In order. The caller builds each phase's loop before it asks for the next."""
    pending = {v for node in region.members for v in node.outputs if region.outside_users(v)}
    while pending:
        results: list[Value] = []
        waiting: set[Node] = set()
        passed: list[Node] = []
        count = 0
        for node in _nearby(program, pending, results):
            if node in waiting:
                if node in region.members:
                    break
                passed.append(node)
                waiting.update(_readers(program, node))
            elif ready := [value for value in node.outputs if value in pending]:
                results += ready
                count = len(passed)
                pending.difference_update(ready)
                is_inner = not region.inner.isdisjoint(ready)
                waiting.update(
                    set(_readers(program, node)) - (region.members if is_inner else set())
                )
                if not pending:
                    break
        yield Phase(results, passed[:count])


def _nearby(program: Program, pending: set[Value], results: list[Value]) -> Iterator[Node]:
    """The ops from the first that is pending, until none has added to `results` for a long way."""
    node: Node | None = min((value.producer for value in pending), key=program.rank)
    count = since = 0
    while node is not None and since < _FARTHEST:
        yield node
        node, count, since = node.next, len(results), since + 1 if count == len(results) else 0


def replace_results(program: Program, region: Region, phase: Phase, made: list[Value]) -> None:
    """Use what was `made`, just before the phase's last result, in place of its results."""
    last = phase.results[-1].producer
    for value, new in zip(phase.results, made, strict=True):
        program.replace(value, new, region.outside_users(value))
    for node in phase.followers:
        program.move_before(node, last)


def _readers(program: Program, node: Node) -> Iterable[Node]:
    """`Graph.ops_reading`, but from the index where that is enough, which is much faster."""
    users = [user for value in node.outputs for user in value.users]
    is_plain = all(user.block is node.block and user.role is not Role.LINK for user in users)
    return users if node.outputs and is_plain else program.ops_reading(node)
