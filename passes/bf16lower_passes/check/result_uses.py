"""What a forward result is, as far as dataflow tells. That says which of its errors matter."""

from typing import Literal

from bf16lower_passes.analysis.arithmetic import Arithmetic
from bf16lower_passes.analysis.exponentials import softmax_inputs
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import ELEMENTWISE, MOVEMENT, SUMS_OF_TWO, VIEWS, Role
from bf16lower_passes.ir.walks import (
    carries_errors,
    downstream,
    origin,
    repeats,
    results_of,
    walk,
    with_roles,
)

# "logits" go to a softmax. "copies" are arguments or constants, moved or cast.
# "ratios" are of one probability to another, like importance weights.
Holds = Literal["", "logits", "log-probabilities", "probabilities", "ratios", "copies"]

_COPIES = MOVEMENT | {Role.CAST, Role.SELECT}
_MAPS = ELEMENTWISE | VIEWS | {Role.LINK}
_MOST_BASES = 4
_BENDS = frozenset({Role.FUNCTION, Role.EXPONENTIAL, Role.PERIODIC, Role.SELECT, Role.EXTREME})
_CLIPS = frozenset({"maximum", "minimum", "clamp", "chlo.square"})


class Uses:
    """Of one program's values.

    Attributes:
        in_nats: those that follow from a log-probability or from a ratio like `exp(new - old)`.
        log_ratios: those that follow from a difference of log-probabilities, short of its mean.
        saturated: those that a nonlinear function has shaped since the last matmul.
    """

    def __init__(self, program: Program) -> None:
        self._uniform, scales = program.scalars.uniform, program.analysis(Arithmetic).only_scales
        nodes, self._known = program.in_order(), program.scalars.known
        powers = [node.output for node in nodes if node.name == "exponential"]
        terms = downstream(powers, scales)
        totals = {n.output for n in program.with_role(Role.SUM) if n.inputs[0] in terms}
        totals = downstream(totals, lambda n, v: n.name == "abs" or scales(n, v))
        logs = [node.output for node in nodes if node.name == "log" and node.inputs[0] in totals]
        self._logs = downstream(logs, _keeps_nats)
        self._logits = softmax_inputs(program)
        shares = [
            node.output
            for node in nodes
            if node.name == "logistic"
            or (node.name == "divide" and (node.inputs[1] in totals or node.inputs[1] in terms))
            or (node.name == "exponential" and node.inputs[0] in self._logs)
        ]
        self._probabilities = downstream(shares, with_roles(_COPIES))
        changes = {n.output for n in nodes if n.name == "subtract" and n.inputs[0] in self._logs}
        ratios = (value for value in powers if origin(value.producer.inputs[0], VIEWS) in changes)
        self._ratios = downstream(ratios, with_roles(_COPIES))
        shifted = (
            v for v in powers if origin(v.producer.inputs[0], VIEWS).producer.name == "subtract"
        )
        exponents = [origin(value.producer.inputs[0], VIEWS) for value in shifted]
        self.in_nats = downstream([*logs, *exponents], lambda n, _: n.role is not Role.CONTRACTION)
        given = downstream(
            (value for entry in program.entries for value in entry.body.arguments),
            with_roles(_COPIES),
        )
        gaps = (
            node.output
            for node in nodes
            if node.name == "subtract" and not self._logs.isdisjoint(node.inputs)
            if all(value in self._logs or value in given for value in node.inputs)
        )
        self.log_ratios = downstream(gaps, _keeps_single_elements)
        bent = (
            node for node in nodes if node.role in _BENDS or node.name in _CLIPS or _gates(node)
        )
        self.saturated = downstream(results_of(bent), carries_errors)
        computed = (v for n in nodes if n.role not in _COPIES and n.inputs for v in n.outputs)
        self._computed = downstream(computed, lambda *_: True)

    def held_by(self, value: Value) -> Holds:
        if value not in self._computed:
            return "copies"
        if value in self._ratios:
            return "ratios"
        if value in self._probabilities:
            return "probabilities"
        if value in self._logs:
            return "log-probabilities"
        return "logits" if origin(value, VIEWS) in self._logits else ""

    def is_residual(self, value: Value) -> bool:
        """Whether it is a mean of squares or of magnitudes, and so small only if each one is."""

        def terms(each: Value) -> list[Value]:
            node = each.producer
            varying = [given for given in node.data if given not in self._known]
            is_scaled = node.name in ("multiply", "divide") and len(varying) == 1
            is_total = node.role in (*VIEWS, Role.SUM, Role.COLLECTIVE_SUM) or node.name in (
                "add",
                "sqrt",
            )
            return varying if is_total or is_scaled else []

        ends = (each for each in walk([value], terms) if not terms(each))
        return all(_is_square(each.producer) for each in ends)

    def added_to(self, value: Value) -> list[Value]:
        """The arguments that `value` is, plus an array. Not so in `x + (y - x) * rate`: an average
        that has settled changes by noise alone."""
        reached = walk([value], _summands)
        terms = [each for each in reached if not _summands(each)]
        bases = [each for each in terms if each.producer.role is Role.ARGUMENT]
        others = [each for each in terms if each not in self._uniform]
        if len(others) < 2:
            return []
        mixed = set(walk((v for t in others for v in _elementwise(t)), _elementwise))
        return [each for each in bases if each.shape == value.shape and each not in mixed][
            :_MOST_BASES
        ]


def _summands(value: Value) -> list[Value]:
    node = value.producer
    if node.is_carry:  # If each trip adds to it, it is its first value plus those terms.
        return node.data if node.outputs[1] in walk(node.inputs[1:], _plain_summands) else []
    return node.data if node.role is Role.LINK else _plain_summands(value)


def _plain_summands(value: Value) -> list[Value]:
    node = value.producer
    is_copy = node.role is Role.CAST or node.name == "sdy.sharding_constraint"
    return node.data if is_copy or node.name in SUMS_OF_TWO else []


def _keeps_nats(node: Node, _: Value) -> bool:
    return node.role in _COPIES or node.name in (*SUMS_OF_TWO, "negate")


def _keeps_single_elements(node: Node, _: Value) -> bool:
    return node.role is not Role.CONTRACTION and (node.role is not Role.SUM or node.output.size > 1)


def _is_square(node: Node) -> bool:
    is_product = node.name == "multiply" and node.inputs[0] is node.inputs[1]
    return is_product or node.name in ("chlo.square", "abs")


def _elementwise(value: Value) -> list[Value]:
    node = value.producer
    return node.data if node.role in _MAPS and not repeats(node) else []


def _gates(node: Node) -> bool:
    """Whether it multiplies two arrays of its own size, as `x * (x > 0)` and a gated unit do."""
    return node.name == "multiply" and not any(repeats(value.producer) for value in node.inputs)
