"""Which values are one number, however they are broadcast, and which number if it is known."""

import math

import numpy as np

from bf16lower_passes.ir.graph import Graph
from bf16lower_passes.ir.nodes import Block, Node, Value
from bf16lower_passes.ir.op_table import ELEMENTWISE, REDUCTIONS, Role
from bf16lower_passes.ir.semantics import comparison_direction, splat_value, ufunc_of

_FOLDED = frozenset({"add", "subtract", "multiply", "divide", "negate", "sqrt", "rsqrt"})
_KEEPS_UNIFORM = ELEMENTWISE | {Role.COMPARE}


class Scalars:
    """The values that are one number, and the trip counts of loops that follow from them."""

    def __init__(self, graph: Graph, given: tuple[Value, ...] = ()) -> None:
        self.uniform: set[Value] = set(given)  # All of its elements are equal.
        self.known: dict[Value, float] = {}  # Before any rounding by a cast.
        self.reduced: set[Value] = set()  # Uniform, and computed from a reduction.
        self._seen: set[Node] = set()
        self._version = -1
        self._graph = graph

    def update(self) -> None:
        """Visit the nodes that are new. No rewrite changes the number that an old value holds."""
        graph = self._graph
        if self._version == graph.version:
            return
        self._version = graph.version
        for body in graph.functions.values():
            self.uniform.update(value for value in body.arguments if value.size == 1)
        for node in graph.in_order():
            if node not in self._seen and node.outputs:
                self._seen.add(node)
                self._visit(node)

    def _visit(self, node: Node) -> None:
        if node.role is Role.CONSTANT:
            number = splat_value(node)
            if number is not None:
                self.uniform.add(node.output)
                self.known[node.output] = number
                return
        copies = node.role is Role.LAYOUT or node.role is Role.EXTRACT or node.is_invariant
        inputs = node.inputs[:1] if copies else node.inputs
        follows = (copies or node.role in _KEEPS_UNIFORM) and self.uniform.issuperset(inputs)
        for output in node.outputs:
            if not follows and output.shape.count(1) != len(output.shape):
                continue
            self.uniform.add(output)
            reduces = node.role in REDUCTIONS or node.role is Role.CONTRACTION
            if reduces or not self.reduced.isdisjoint(inputs):
                self.reduced.add(output)
            if follows and all(value in self.known for value in inputs):
                number = _fold(node, copies, [self.known[value] for value in inputs])
                if number is not None:
                    self.known[output] = number

    def trips(self, block: Block) -> tuple[int, bool]:
        """How often `block` runs in one call, and whether that is only a guess."""
        counts = [
            self.trip_count(outer.owner)
            for outer in block.enclosing()
            if outer.owner is not None and outer.owner.name == "while"
        ]
        return math.prod(count for count in counts if count is not None), None in counts

    def trip_count(self, loop: Node) -> int | None:
        test = loop.regions[0].terminator.inputs[0].producer
        if test.name != "compare" or comparison_direction(test) != "LT":
            return None
        counter, limit = test.inputs
        if not counter.producer.is_carry:
            return None
        start, following = counter.producer.inputs
        step = following.producer
        if step.name != "add" or step.inputs[0].producer is not counter.producer:
            return None
        first, last, stride = (self.known.get(v) for v in (start, limit, step.inputs[1]))
        if first is None or last is None or not stride or not math.isfinite(last - first):
            return None
        return max(0, math.ceil((last - first) / stride))


def _fold(node: Node, copies: bool, numbers: list[float]) -> float | None:
    if copies or (node.role is Role.CAST and node.output.is_float):
        return numbers[0]
    if node.name not in _FOLDED or (ufunc := ufunc_of(node)) is None:
        return None
    try:
        with np.errstate(divide="raise", invalid="raise", over="ignore", under="ignore"):
            return float(ufunc(*map(float, numbers)))
    except FloatingPointError:
        return None
