"""How much of a value is state. State must cross the wire exactly, but a gradient need not."""

import math
from functools import cached_property

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.state import State
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import COLLECTIVES, MOVEMENT, Role
from bf16lower_passes.ir.walks import downstream

_COPIES = MOVEMENT | COLLECTIVES | {Role.CAST, Role.SELECT, Role.SUM}


class StateShare:
    """Bounds the factor with which state enters an op's result. `named` is the user's `state=`."""

    def __init__(self, program: Program, named: tuple[int, ...] | None) -> None:
        self._program, self._named = program, named

    def of(self, node: Node) -> float:
        shares = self._averaged_state if node.role is Role.SUM else self._state
        return shares.get(node.output, 0)

    @cached_property
    def _state(self) -> dict[Value, float]:
        """For each value on the way from state to its result, a bound on the state's factor in it.

        bf16 state counts too: its update is to be rounded once, and stochastically.
        """
        program = self._program
        analyses = [program.analysis(State, t, self._named) for t in ("f32", "bf16")]
        factors = self._factors(analyses)
        for state in analyses:  # However it is scaled, state with no other way must cross exactly.
            arguments = [piece.entry.body.arguments[piece.argument] for piece in state.pieces]
            local = downstream(
                arguments, lambda node, v: v in factors and node.role not in COLLECTIVES
            )
            sent = sum(1 << n for n, piece in enumerate(state.pieces) if piece.value not in local)
            factors.update((value, math.inf) for value, bits in state.path.items() if bits & sent)
        return factors

    @cached_property
    def _averaged_state(self) -> dict[Value, float]:
        """The same where copies of the state are averaged along an axis, as in local SGD."""
        named, sums = self._named, frozenset({Role.SUM})
        analyses = [self._program.analysis(State, t, named, None, sums) for t in ("f32", "bf16")]
        # State that is multiplied by data on its way is part of a gradient.
        return {v: factor for v, factor in self._factors(analyses).items() if factor < math.inf}

    def _factors(self, analyses: list[State]) -> dict[Value, float]:
        factors = {value: 1.0 for state in analyses for value in state.path}
        for node in self._program.in_order():
            if node.outputs and node.output in factors and not node.is_carry:
                factor = _factor_of_state(node, factors, self._program.scalars.known)
                factors.update((value, factor) for value in node.outputs if value in factors)
        return factors


def _factor_of_state(node: Node, factors: dict[Value, float], known: dict[Value, float]) -> float:
    carried = [factors[value] for value in node.data if value in factors]
    if not carried:
        return 1.0
    if node.name in ("add", "subtract"):
        return sum(carried)
    scales = [known[value] for value in node.inputs if value in known]
    if node.name == "multiply" and scales:
        return carried[0] * abs(scales[0])
    if node.name == "divide" and node.inputs[1] in known and scales[0]:
        return carried[0] / abs(scales[0])
    copies = node.role in _COPIES or node.name == "negate"
    return max(carried) if copies else math.inf
