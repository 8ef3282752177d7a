"""Find differences whose two sides square the same data by different routes.

Those are ‖x‖² − 2 x·y and E[xy] − E[x] E[y]. Each side is far larger than the difference, so an
error of one part in 256 in a side can exceed the result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Literal

from bf16lower_passes.analysis.arithmetic import Arithmetic, Term, factors
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import SUMS_OF_TWO, Role
from bf16lower_passes.ir.walks import is_light, walk

# A residual stream is a sum of any length, and only its latest terms can cancel each other.
_MAX_TERMS = 8
_MEANS = frozenset({Role.SUM, Role.COLLECTIVE_SUM, Role.CONTRACTION})


@dataclass(frozen=True)
class Cancellation:
    """A difference whose sides nearly cancel."""

    difference: Node
    contractions: frozenset[Node]  # Those between the data and the difference.


@dataclass(frozen=True)
class _Reading:
    """One way to read a term as quadratic in `data`."""

    form: Literal["mean of product", "product of means"]
    data: frozenset[Value]
    route: frozenset[Node]  # The products, sums and contractions that it goes through.


def _opposed_terms(
    program: Program, is_wanted: Callable[[Node], bool], doubts_signs: bool = False
) -> Iterator[tuple[Node, Value, Value]]:
    """Each addition, with each pair of wanted terms that meet in it with opposite signs, through
    any sums before it. With `doubts_signs`, a factor given at run time may have either sign."""
    arithmetic, sums = program.analysis(Arithmetic), dict[Value, list[tuple[int, Value]]]()

    def signed(term: Term) -> list[tuple[int, Value]]:
        sign = 0 if doubts_signs and not term.is_sign_known else term.sign
        if term.core in sums:
            return [(sign * inner, value) for inner, value in sums[term.core]]
        return [(sign, term.core)] if is_wanted(term.core.producer) else []

    for node in program.with_role(Role.ARITHMETIC):
        if node.name in SUMS_OF_TWO and node.output.is_float:
            left, right = map(signed, arithmetic.terms(node))
            sums[node.output] = (left + right)[-_MAX_TERMS:]
            yield from ((node, a, b) for (s, a), (t, b) in product(left, right) if s * t <= 0)


class Cancellations:
    """Lists a program's cancellations in `found`."""

    def __init__(self, program: Program) -> None:
        self._arithmetic = program.analysis(Arithmetic)
        self._readings: dict[Value, list[_Reading]] = {}
        self.found: list[Cancellation] = []
        for node, one, other in _opposed_terms(program, self._may_cancel, doubts_signs=True):
            matches = [
                frozenset(n for n in a.route | b.route if n.role is Role.CONTRACTION)
                for a, b in product(self._readings_of(one), self._readings_of(other))
                if one is not other and (_cancel(a, b) or _cancel(b, a))
            ]
            if matches:
                self.found.append(Cancellation(node, min(matches, key=len)))

    def _may_cancel(self, node: Node) -> bool:
        pair = factors(node)
        is_of_means = pair and all(self._core(each).producer.role in _MEANS for each in pair)
        return node.role in _MEANS or bool(is_of_means)

    def _readings_of(self, term: Value) -> list[_Reading]:
        if term not in self._readings:
            self._readings[term] = list(self._read(term))
        return self._readings[term]

    def _core(self, value: Value) -> Value:
        return self._arithmetic.term(value).core

    def _read(self, term: Value) -> Iterator[_Reading]:
        node = term.producer
        if node.role is Role.CONTRACTION:
            for data, route in self._products(term):
                yield _Reading("mean of product", data, route)
        for averaged, mean in self._means(term):
            for data, route in self._products(averaged):
                yield _Reading("mean of product", data, route | mean)
        if pair := factors(node):
            left, right = (list(self._means(self._core(factor))) for factor in pair)
            for (x, x_route), (y, y_route) in product(left, right):
                yield _Reading("product of means", frozenset({x, y}), x_route | y_route | {node})

    def _products(self, value: Value) -> Iterator[tuple[frozenset[Value], frozenset[Node]]]:
        """The pairs of which `value` is the product, perhaps with a weight."""
        pair = [self._core(factor) for factor in factors(value.producer)]
        if pair:
            route = frozenset({value.producer})
            yield frozenset(pair), route
            for weighted, plain in (pair, pair[::-1]):
                if weighted.producer.role is Role.ARITHMETIC:
                    for factor in factors(weighted.producer):
                        yield frozenset({self._core(factor), plain}), route

    def _means(self, value: Value) -> Iterator[tuple[Value, frozenset[Node]]]:
        """The values of which `value` is a sum or a weighted sum."""
        route: set[Node] = set()
        while value.producer.role in (Role.SUM, Role.COLLECTIVE_SUM):
            route.add(value.producer)
            value = self._core(value.producer.inputs[0])
        node = value.producer
        if route:
            yield value, frozenset(route)
        if node.role is Role.CONTRACTION or route:
            for operand in factors(node):
                yield self._core(operand), frozenset(route | {node})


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


# A difference of two products of the same data cancels, as a determinant does.

_SMALL_MATRIX = 8


def determinants(program: Program) -> Iterator[Node]:
    """`a * d - b * c`, where all four are entries of one array. A rotation has two arrays."""
    arithmetic = program.analysis(Arithmetic)
    for node in filter(arithmetic.is_difference, program.with_role(Role.ARITHMETIC)):
        products = [term.core.producer for term in arithmetic.terms(node)]
        pairs = [factors(each) if each.role is Role.ARITHMETIC else [] for each in products]
        if all(pairs):
            entries = [value for pair in pairs for value in pair]
            arrays = {arithmetic.term(value).core for value in entries}
            if len(arrays) == 1 and entries[0].size < arrays.pop().size:
                yield node


def makes_entries(node: Node, _: Value) -> bool:
    """Products of small matrices are no more work than elementwise ops."""
    is_product = node.role is Role.CONTRACTION
    return contraction.extent(node).k < _SMALL_MATRIX if is_product else is_light(node)


def explained_squares(program: Program) -> Iterator[Node]:
    """In `y.T @ y - w @ (z.T @ y)`, the second term is the part of the first that a fit explains.
    Gives the contractions of both."""
    arithmetic = program.analysis(Arithmetic)

    def operands(node: Node) -> list[Value]:
        return [arithmetic.term(value).core for value in node.inputs[:2]]

    def inner_products(node: Node) -> list[Node]:
        return [v.producer for v in operands(node) if v.producer.role is Role.CONTRACTION]

    def explains(other: Node, square: Node) -> Iterator[Node]:
        data, same = operands(square)
        inner = inner_products(other)
        chain = walk([other], lambda node: inner_products(node) if node in (other, *inner) else [])
        if data is same and square not in chain and any(data in operands(n) for n in chain):
            yield from (square, *chain)

    for _, one, other in _opposed_terms(program, lambda node: node.role is Role.CONTRACTION):
        yield from explains(one.producer, other.producer)
        yield from explains(other.producer, one.producer)
