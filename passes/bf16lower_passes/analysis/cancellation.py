"""Find differences whose two sides square the same data by different routes.

Those are ‖x‖² − 2 x·y and E[xy] − E[x] E[y]. Each side is far larger than the difference, so an
error of one part in 256 in a side can exceed the result.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Literal

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import origin

# A residual stream is a sum of any length, and only its latest terms can cancel each other.
_MAX_TERMS = 6
_TRANSPARENT = (Role.LAYOUT, Role.CAST, Role.EXTRACT, Role.COLLECTIVE_MOVE)


@dataclass(frozen=True)
class Cancellation:
    difference: Node
    contractions: frozenset[Node]  # Those between the data and the difference.


@dataclass(frozen=True)
class _Reading:
    """One way to read a term as quadratic in `data`."""

    form: Literal["mean of product", "product of means"]
    data: frozenset[Value]
    route: frozenset[Node]  # The products, sums and contractions that it goes through.


_Term = tuple[int, Value]  # Its sign, or 0 if that is unknown; and the value, up to scaling.


class Cancellations:
    def __init__(self, program: Program) -> None:
        self._scalars = program.scalars
        self._terms: dict[Value, list[_Term]] = {}
        self._readings: dict[Value, list[_Reading]] = {}
        self._stripped: dict[Value, _Term] = {}
        self.found: list[Cancellation] = []
        for node in program.in_order():
            if node.name in ("add", "subtract") and node.output.is_float:
                self._visit(node)

    def _visit(self, node: Node) -> None:
        left = self._terms_of(node.inputs[0], 1)
        right = self._terms_of(node.inputs[1], 1 if node.name == "add" else -1)
        self._terms[node.output] = (left + right)[-_MAX_TERMS:]
        for (sign, one), (other_sign, other) in product(left, right):
            if sign * other_sign <= 0 and one is not other:
                matches = [
                    frozenset(n for n in a.route | b.route if n.role is Role.CONTRACTION)
                    for a, b in product(self._readings[one], self._readings[other])
                    if _cancel(a, b) or _cancel(b, a)
                ]
                if matches:
                    self.found.append(Cancellation(node, min(matches, key=len)))

    def _terms_of(self, value: Value, sign: int) -> list[_Term]:
        own_sign, core = self._strip(value)
        sign *= own_sign
        if core in self._terms:
            return [(sign * inner_sign, term) for inner_sign, term in self._terms[core]]
        if core not in self._readings:
            self._readings[core] = list(self._read(core))
        return [(sign, core)] if self._readings[core] else []

    def _strip(self, value: Value) -> _Term:
        """`value` without its layout, casts and scalar factors, and the sign that those give."""
        if value not in self._stripped:
            sign, core = 1, origin(value, _TRANSPARENT)
            while (step := self._unscale(core.producer)) is not None:
                sign, core = sign * step[0], origin(step[1], _TRANSPARENT)
            self._stripped[value] = (sign, core)
        return self._stripped[value]

    def _unscale(self, node: Node) -> _Term | None:
        if node.name == "negate":
            return -1, node.inputs[0]
        factors = _factors(node)
        if factors and factors[0] is factors[1] and node.role is not Role.CONTRACTION:
            root = origin(factors[0], _TRANSPARENT).producer
            return (1, root.inputs[0]) if root.name == "sqrt" else None
        if node.name not in ("multiply", "divide"):
            return None
        for scaled, factor in (node.inputs, node.inputs[::-1])[: 1 + (node.name == "multiply")]:
            known = self._scalars.known.get(factor)
            if known is not None:
                return (-1 if known < 0 else 1), scaled
            if factor in self._scalars.uniform and node.name == "divide":
                return 1, scaled  # A count.
            if factor in self._scalars.uniform and scaled not in self._scalars.uniform:
                return 0, scaled
        return None

    def _read(self, term: Value) -> Iterator[_Reading]:
        node = term.producer
        if node.role is Role.CONTRACTION:
            for data, route in self._products(term):
                yield _Reading("mean of product", data, route)
        for averaged, mean in self._means(term):
            for data, route in self._products(averaged):
                yield _Reading("mean of product", data, route | mean)
        if factors := _factors(node):
            left, right = (list(self._means(self._strip(factor)[1])) for factor in factors)
            for (x, x_route), (y, y_route) in product(left, right):
                yield _Reading("product of means", frozenset({x, y}), x_route | y_route | {node})

    def _products(self, value: Value) -> Iterator[tuple[frozenset[Value], frozenset[Node]]]:
        """The pairs of which `value` is the product, perhaps with a weight."""
        factors = [self._strip(factor)[1] for factor in _factors(value.producer)]
        if factors:
            route = frozenset({value.producer})
            yield frozenset(factors), route
            for weighted, plain in (factors, factors[::-1]):
                if weighted.producer.name == "multiply":
                    for factor in weighted.producer.inputs:
                        yield frozenset({self._strip(factor)[1], plain}), route

    def _means(self, value: Value) -> Iterator[tuple[Value, frozenset[Node]]]:
        """The values of which `value` is a sum or a weighted sum."""
        route: set[Node] = set()
        while value.producer.role in (Role.SUM, Role.COLLECTIVE_SUM):
            route.add(value.producer)
            value = self._strip(value.producer.inputs[0])[1]
        node = value.producer
        if route:
            yield value, frozenset(route)
        if node.role is Role.CONTRACTION or (route and node.name == "multiply"):
            for operand in node.inputs[:2]:
                yield self._strip(operand)[1], frozenset(route | {node})


def _factors(node: Node) -> list[Value]:
    if node.name == "multiply" or node.role is Role.CONTRACTION:
        return node.inputs[:2]
    return node.inputs * 2 if node.name == "chlo.square" else []


def _cancel(one: _Reading, other: _Reading) -> bool:
    if one.form != "mean of product" or not one.route.isdisjoint(other.route):
        return False
    if other.form == "product of means":
        return one.data == other.data
    is_squared_norm = len(one.data) == 1 and len(one.route) <= 2
    return is_squared_norm and one.data <= other.data and _is_inner_product(other)


def _is_inner_product(reading: _Reading) -> bool:
    """A contraction alone, or a product and its sum."""
    contractions = sum(node.role is Role.CONTRACTION for node in reading.route)
    return len(reading.route) == (1 if contractions else 2)
