"""Which values cannot stand being rounded to 8 bits. Autocast and the collectives both ask."""

import numpy as np

from bf16lower_passes.analysis.cancellation import Cancellations
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.scalars import f32_table
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import COLLECTIVES, MOVEMENT, PLAIN, Role
from bf16lower_passes.ir.walks import downstream, origin, upstream, with_roles

LARGEST_EXACT_INTEGER = 256
_SMALL_INTEGERS = frozenset({"i1", "i2", "i4", "i8", "ui2", "ui4", "ui8"})
_plain = with_roles(PLAIN | COLLECTIVES)


class Guards:
    def __init__(self, program: Program) -> None:
        self._scalars = program.scalars
        nodes = program.in_order()
        factorizations = program.with_role(Role.FACTORIZATION)
        solved = self._up_to_scaling([v for node in factorizations for v in node.outputs])
        indices = self._up_to_scaling([n.output for n in nodes if self._makes_indices(n)])
        self._exact = {
            "holds positions or integers that 8 bits cannot tell apart": indices,
            "comes from a factorization or solve": solved,
        }
        applied = [
            operand
            for node in program.with_role(Role.CONTRACTION)
            if not solved.isdisjoint(node.inputs)
            for operand in node.data
        ]
        sinks = {
            "becomes an integer": [
                v for node in nodes if _casts_to_integer(node) for v in node.data
            ],
            "is an angle for sin or cos": [
                value for node in program.with_role(Role.PERIODIC) for value in node.data
            ],
            "is factorized or solved": [value for node in factorizations for value in node.data],
            "is multiplied by an inverse or a factor": applied,
        }
        self._sensitive = {why: upstream(seeds, _plain) for why, seeds in sinks.items()}
        cancellations = program.analysis(Cancellations).found
        self._cancelling = {node for found in cancellations for node in found.contractions}
        self._sides = upstream(
            [value for found in cancellations for value in found.difference.inputs], self._is_side
        )

    def reason(self, node: Node) -> str:
        """Why the operands of a contraction or a collective must not be rounded, or ""."""
        for why, values in self._exact.items():
            if not values.isdisjoint(node.data):
                return f"an operand {why}"
        for why, values in self._sensitive.items():
            if not values.isdisjoint(node.outputs):
                return f"its result {why}"
        is_side = node.role is not Role.CONTRACTION and not self._sides.isdisjoint(node.outputs)
        if is_side or node in self._cancelling:
            return "its result is one side of a difference that cancels"
        return ""

    @staticmethod
    def _is_side(node: Node, value: Value) -> bool:
        return _plain(node, value) or node.name == "chlo.square"

    def _up_to_scaling(self, seeds: list[Value]) -> set[Value]:
        uniform = self._scalars.uniform

        def passable(node: Node, value: Value) -> bool:
            if node.role in MOVEMENT or node.role is Role.COLLECTIVE_MOVE:
                return True
            return node.role in PLAIN and all(v is value or v in uniform for v in node.data)

        return downstream([value for value in seeds if value not in uniform], passable)

    def _makes_indices(self, node: Node) -> bool:
        if not node.outputs or not node.output.is_float:
            return False
        if node.role is Role.IOTA:
            return _iota_end(node) > LARGEST_EXACT_INTEGER
        if node.role is Role.CONSTANT:
            return _holds_large_integers(node)
        if node.role is Role.CAST:
            return _is_integer(node.inputs[0]) and _may_be_large(node.inputs[0])
        if node.name in ("add", "subtract"):
            for shifted, offset in (node.inputs, node.inputs[::-1]):
                source = origin(shifted, (Role.LAYOUT, Role.CAST)).producer
                if source.role is Role.IOTA and offset in self._scalars.uniform:
                    shift = abs(self._scalars.known.get(offset, np.inf))
                    return _iota_end(source) + shift > LARGEST_EXACT_INTEGER
        return False


def _is_integer(value: Value) -> bool:
    return value.dtype.startswith(("i", "ui"))


def _casts_to_integer(node: Node) -> bool:
    return node.role is Role.CAST and _is_integer(node.output) and node.output.dtype != "i1"


def _iota_end(iota: Node) -> float:
    size = iota.output.shape[iota.attribute("iota_dimension").value]
    return size - 1 if size >= 0 else np.inf


def _may_be_large(integer: Value) -> bool:
    while integer.dtype not in _SMALL_INTEGERS:
        node = origin(integer, (Role.LAYOUT, Role.EXTRACT)).producer
        if node.role is Role.IOTA:
            return _iota_end(node) > LARGEST_EXACT_INTEGER
        if node.role is not Role.CAST or not _is_integer(node.inputs[0]):
            return True
        integer = node.inputs[0]
    return False


def _holds_large_integers(constant: Node) -> bool:
    table = f32_table(constant)
    # The first few elements settle it for weights, which can take gigabytes.
    if table is None or any(np.any(part != np.round(part)) for part in (table[:64], table)):
        return False
    return bool(LARGEST_EXACT_INTEGER < np.max(np.abs(table)) <= 2**24)
