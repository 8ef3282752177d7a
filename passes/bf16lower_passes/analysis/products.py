"""A difference of two products of the same data cancels, as a determinant does."""

from collections.abc import Iterator
from itertools import product

from bf16lower_passes.analysis.arithmetic import Arithmetic, Term, factors
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import SUMS_OF_TWO, Role
from bf16lower_passes.ir.walks import is_light, walk

_MOST_TERMS = 8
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
    sums: dict[Value, list[tuple[int, Node]]] = {}

    def products_in(term: Term) -> list[tuple[int, Node]]:
        if term.core in sums:
            return [(term.sign * sign, node) for sign, node in sums[term.core]]
        node = term.core.producer
        return [(term.sign, node)] if node.role is Role.CONTRACTION else []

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

    for node in program.with_role(Role.ARITHMETIC):
        if node.name in SUMS_OF_TWO and node.output.is_float:
            left, right = map(products_in, arithmetic.terms(node))
            sums[node.output] = (left + right)[-_MOST_TERMS:]
            for (sign, one), (other_sign, other) in product(left, right):
                if sign != other_sign:
                    yield from explains(one, other)
                    yield from explains(other, one)
