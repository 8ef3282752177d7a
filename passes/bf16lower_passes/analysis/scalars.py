"""Which values are one number, however they are broadcast, and which number if it is known."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from bf16lower_passes.ir.graph import Graph
from bf16lower_passes.ir.nodes import Block, Node, Value
from bf16lower_passes.ir.op_table import ELEMENTWISE, REDUCTIONS, Role

_FOLDS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negate": operator.neg,
    "sqrt": math.sqrt,
    "rsqrt": lambda x: 1 / math.sqrt(x),
}
_KEEPS_UNIFORM = ELEMENTWISE | {Role.COMPARE}


class Scalars:
    def __init__(self, graph: Graph, given: tuple[Value, ...] = ()) -> None:
        self.uniform: set[Value] = set(given)  # All of its elements are equal.
        self.known: dict[Value, float] = {}  # Before any rounding by a cast.
        self.reduced: set[Value] = set()  # Uniform, and computed from a reduction.
        for body in graph.functions.values():
            self.uniform.update(value for value in body.arguments if value.size == 1)
        for node in graph.in_order():
            if node.outputs:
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
            if not follows and output.size != 1:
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
            self._trip_count(outer.owner)
            for outer in block.enclosing()
            if outer.owner is not None and outer.owner.name == "while"
        ]
        return math.prod(count for count in counts if count is not None), None in counts

    def _trip_count(self, loop: Node) -> int | None:
        test = loop.regions[0].terminator.inputs[0].producer
        if test.name != "compare" or "LT" not in str(test.attribute("comparison_direction")):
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
    if node.name not in _FOLDS or (node.name == "divide" and not node.output.is_float):
        return None
    try:
        return float(_FOLDS[node.name](*numbers))
    except (ArithmeticError, ValueError):
        return None


def splat_value(constant: Node) -> float | None:
    is_real = constant.output.is_float or constant.output.dtype.startswith(("i", "ui"))
    # MLIR's bindings raise as they read a complex constant.
    attribute = constant.attribute("value") if is_real else None
    if isinstance(attribute, ir.DenseElementsAttr) and attribute.is_splat:
        return float(attribute.get_splat_value().value)
    return None


def f32_table(constant: Node) -> np.ndarray | None:
    """The elements of an f32 constant that is not a splat, without copying them."""
    attribute = constant.attribute("value") if constant.output.dtype == "f32" else None
    is_dense = isinstance(attribute, ir.DenseElementsAttr) and not attribute.is_splat
    if is_dense and constant.output.size:
        return np.asarray(attribute).reshape(-1)
    return None
