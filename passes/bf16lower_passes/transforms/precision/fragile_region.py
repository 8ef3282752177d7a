"""Grow fragile 16-bit ops into the regions that are computed in f32.

A region ends at contractions, at casts to 16 bits that the program makes on purpose, at a residual
stream, and at a loop carry that other ops read. Tests for equality stay outside: both of their
sides are then rounded alike, so that `x == max(x)` still holds somewhere.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

from bf16lower_passes.analysis.arithmetic import Arithmetic
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node, Value, is_edge
from bf16lower_passes.ir.op_table import HALF, MOVEMENT, RETYPABLE, SUMS_OF_TWO, Role
from bf16lower_passes.ir.walks import (
    downstream,
    origin,
    other_input,
    readers,
    repeats,
    walk,
    with_roles,
)
from bf16lower_passes.rewrites.retype import can_retype


class Growth:
    """The ops of one 16-bit type to widen, in `nodes`. Only those that are `is_free` join."""

    def __init__(self, program: Program, dtype: str, is_free: Callable[[Node], bool]) -> None:
        self.nodes: set[Node] = set()
        self._dtype = dtype
        self._is_free = is_free
        self._uniform, self._constants = program.scalars.uniform, program.scalars.known
        self._arithmetic = program.analysis(Arithmetic)
        products = [node.output for node in program.with_role(Role.CONTRACTION)]
        self._streams = downstream(products, self._only_adds)

    def add_sensitive(self, seeds: Iterable[Node]) -> None:
        """Add the seeds' backward and forward slices."""
        fresh = self._backward([node for node in seeds if self._may_seed(node)])
        while fresh:
            self._private_inputs(self._forward(fresh, crosses_loops=True))
            fresh = self._closed_carries()

    def add_products(self, products: Collection[Node]) -> None:
        """Add contractions, and the slices of their operands."""
        operands = (value for node in products for value in node.data)
        self.add_sensitive(v.producer for v in operands if self._may_feed(v))
        self.add_sensitive(node for node in products if node.output.dtype == self._dtype)

    def drop_lopsided_tests(self) -> None:
        """Leave out a comparison if one side is wide, and the other a rounded copy from the same
        region: `x >= max(x)` could then hold nowhere."""
        tests = [node for node in self.nodes if node.role is Role.COMPARE]
        wide = [v for n in self.nodes for v in n.outputs if v.dtype == self._dtype] if tests else []
        copies = downstream(wide, with_roles(MOVEMENT | {Role.SELECT, Role.EXTREME, Role.CAST}))
        for test in tests:
            if any(v in copies and v.producer not in self.nodes for v in test.data):
                self.nodes.remove(test)

    def _may_seed(self, node: Node) -> bool:
        return self._is_free(node) and not (self._rounds(node) and self._must_round(node))

    def _rounds(self, node: Node) -> bool:
        is_narrowing = node.role is Role.CAST and node.output.dtype == self._dtype
        return is_narrowing and node.inputs[0].is_float

    def _must_round(self, cast: Node) -> bool:
        return cast.inputs[0].dtype != "f32" or is_deliberate(cast, self._arithmetic)

    def add_accumulating(self, seeds: Iterable[Node]) -> None:
        """Add the seeds' forward slices, and the ops that only those read."""
        fresh = [node for node in seeds if self._is_free(node) and node not in self.nodes]
        self.nodes.update(fresh)
        self._private_inputs(self._forward(fresh, crosses_loops=False))

    def _may_join(self, node: Node) -> bool:
        is_open = node.role is not Role.COMPARE and can_retype(node) and not is_edge(node)
        return is_open and self._is_free(node)

    def _inputs(self, node: Node) -> list[Value]:
        if self._is_round_trip(node):
            return [origin(node.inputs[0])]
        return [] if node.role is Role.CONTRACTION else node.data

    def _is_round_trip(self, node: Node) -> bool:
        """Whether `node` narrows again what went to f32 only to be spread out."""
        is_narrowing = node.role is Role.CAST and node.output.dtype == self._dtype
        return is_narrowing and self._is_widening(origin(node.inputs[0]).producer)

    def _is_widening(self, node: Node) -> bool:
        is_cast = node.role is Role.CAST
        return is_cast and (node.inputs[0].dtype, node.output.dtype) == (self._dtype, "f32")

    def _may_feed(self, value: Value) -> bool:
        node = value.producer
        if self._is_widening(node):
            spread = downstream([value], with_roles({Role.LAYOUT}))
            returns = any(self._is_round_trip(user) for each in spread for user in each.users)
            return (returns or value in self._uniform) and self._may_join(node)
        if value.dtype != self._dtype or node.is_carry:
            return False
        if node.role is Role.CONTRACTION:  # It hands over its accumulator.
            is_plain = all(operand.dtype in HALF for operand in node.inputs[:2])
            return is_plain and node.attribute("algorithm") is None and self._is_free(node)
        if not self._may_join(node):
            return False
        is_exact = not self._rounds(node) or self._is_round_trip(node)
        return is_exact or value in self._uniform or not self._must_round(node)

    def _backward(self, seeds: list[Node]) -> list[Node]:
        def feeders(node: Node) -> list[Node]:
            outside = (value for value in self._inputs(node) if value.producer not in self.nodes)
            return [v.producer for v in outside if self._may_feed(v)]

        found = walk(seeds, feeders)
        self.nodes.update(found)
        return found

    def _forward(self, seeds: list[Node], crosses_loops: bool) -> list[Node]:
        def join_readers(node: Node) -> Iterator[Node]:
            for value in node.outputs:
                if value in self._constants:  # JAX shares one between ops that are unrelated.
                    continue
                for user in self._followers(value):
                    if user in self.nodes or not self._may_join(user):
                        continue
                    if user.name == "while" and not (crosses_loops and _only_stores(user)):
                        continue
                    if not self._joins_stream(user, value):
                        self.nodes.add(user)
                        yield user

        return walk(seeds, join_readers)

    def _followers(self, value: Value) -> list[Node]:
        if value.dtype == self._dtype:
            return value.users
        if value.dtype != "f32" or value.producer.role is not Role.CAST:
            return []

        # The gradient of a sum or a mean goes through f32 and back.
        def spreads(node: Node, source: Value) -> bool:
            is_scaling = node.role is Role.ARITHMETIC and all(
                other is source or other in self._uniform for other in node.data
            )
            return node.role in (Role.LAYOUT, Role.SUM) or is_scaling

        users = (user for spread in downstream([value], spreads) for user in spread.users)
        return [u for u in users if u.role is Role.CAST and u.output.dtype == self._dtype]

    def _adds(self, node: Node) -> bool:
        return node.name in SUMS_OF_TWO and not self._arithmetic.is_difference(node)

    def _only_adds(self, node: Node, _: Value) -> bool:
        return node.role in MOVEMENT or self._adds(node)

    def _joins_stream(self, node: Node, value: Value) -> bool:
        if not self._adds(node) or repeats(value.producer):
            return False
        other = other_input(node, value)
        is_stream = other in self._streams and other.producer not in self.nodes
        goes_on = any(
            user.role is Role.CONTRACTION or user.role in RETYPABLE for user in node.output.users
        )
        return is_stream and goes_on

    def _private_inputs(self, nodes: list[Node]) -> None:
        """Add the producers that nothing else reads, and scalars, which cost nothing."""

        def join_producers(reader: Node) -> Iterator[Node]:
            for value in self._inputs(reader):
                node = value.producer
                if node in self.nodes or not self._may_feed(value):
                    continue
                if value in self._uniform or self.nodes.issuperset(readers(node)):
                    self.nodes.add(node)
                    yield node

        walk(nodes, join_producers)

    def _closed_carries(self) -> list[Node]:
        """Carries that never leave the region, like the running maximum of a softmax."""
        carries = {user for node in self.nodes for user in readers(node) if user.is_carry}
        closed = [
            carry
            for carry in carries - self.nodes
            if carry.output.dtype == self._dtype
            and carry.inputs[1].producer in self.nodes
            and all(u in self.nodes or u.role is Role.COMPARE for u in carry.outputs[1].users)
            and self._may_join(carry)
        ]
        self.nodes.update(closed)
        return closed


def _only_stores(link: Node) -> bool:
    """Whether a loop just reads this value, or just writes slices into it."""
    writer = link.inputs[1].producer
    is_stack = writer.name == "dynamic_update_slice" and link.outputs[1].users == [writer]
    return link.is_invariant or is_stack


# Tell the casts to 16 bits that a program makes on purpose from those that only match types.

_HOLDERS = frozenset({"func.return", "dynamic_update_slice", "scatter"})


def is_deliberate(cast: Node, arithmetic: Arithmetic) -> bool:
    """Whether the program subtracts the cast's result from its source, returns it or stores it."""
    views = downstream([cast.output], with_roles({Role.LAYOUT}))
    users = (user for view in views for user in view.users)
    is_held = any(user.name in _HOLDERS or user.is_carry for user in users)
    return is_held or arithmetic.is_subtracted_from_source(cast)
