"""Which ops change a value by only a little: the mark of a weight or a moving average."""

from bf16lower_passes.analysis.arithmetic import Arithmetic
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import COLLECTIVES, PLAIN, SUMS_OF_TWO, Role
from bf16lower_passes.ir.walks import origin, other_input

LARGEST_STEP = 0.25
SCALAR_VIEWS = (Role.LAYOUT, Role.CAST)


class SmallSteps:
    """Knows the terms that have a small scalar factor, such as a learning rate."""

    def __init__(self, program: Program) -> None:
        self._scalars = program.scalars
        self._arithmetic = program.analysis(Arithmetic)
        self._scaled: set[Value] = set()  # Terms with a small scalar factor.
        for node in program.in_order():
            if node.outputs and node.output.is_float and self._is_scaled(node):
                self._scaled.update(node.outputs)

    def is_step(self, node: Node, value: Value) -> bool:
        """Whether `node` takes its input `value` a small step."""
        if node.role is Role.SCATTER_ADD:
            return True
        if node.name == "multiply":
            return self._is_decay(other_input(node, value))
        if node.name in SUMS_OF_TWO:
            term = other_input(node, value)
            return (term in self._scaled or self._is_small(term)) and self._keeps_sign(node, value)
        return False

    def _keeps_sign(self, total: Node, value: Value) -> bool:
        """As `w` does in `w - step` and in `-(step - w)`, but not in `step - w`."""
        arithmetic, users = self._arithmetic, total.output.users
        is_negated = bool(users) and all(map(arithmetic.is_negation, users))
        return (arithmetic.terms(total)[total.inputs.index(value)].sign < 0) == is_negated

    def _is_small(self, value: Value) -> bool:
        known = self._scalars.known.get(value)
        if known is not None:
            return 0 < abs(known) <= LARGEST_STEP
        return value in self._scalars.uniform and value not in self._scalars.reduced

    def _is_decay(self, factor: Value) -> bool:
        known = self._scalars.known.get(factor)
        if known is not None:
            return 1 - LARGEST_STEP <= known <= 1
        node = origin(factor, SCALAR_VIEWS).producer
        if not self._arithmetic.is_difference(node):
            return False
        pairs = (node.inputs, node.inputs[::-1])[: 1 + (node.name == "add")]
        return any(self._scalars.known.get(one) == 1 and self._is_small(r) for one, r in pairs)

    def _is_scaled(self, node: Node) -> bool:
        if node.output in self._scalars.known:
            return False
        terms = [value for value in node.data if self._scalars.known.get(value) != 0]
        if node.name == "multiply":
            return any(value in self._scaled or self._is_small(value) for value in node.inputs)
        if node.name == "divide":
            numerator, divisor = node.inputs
            if numerator in self._scaled or self._is_small(numerator):
                return True
            is_mean = origin(numerator, SCALAR_VIEWS).producer.role is Role.SUM
            known = self._scalars.known.get(divisor)
            is_large = self._is_small(divisor) if known is None else abs(known) * LARGEST_STEP >= 1
            return is_large and not is_mean
        if node.name in ("add", "subtract"):
            return bool(terms) and self._scaled.issuperset(terms)
        is_plain = node.role in PLAIN or node.role in COLLECTIVES
        return is_plain and not self._scaled.isdisjoint(terms)
