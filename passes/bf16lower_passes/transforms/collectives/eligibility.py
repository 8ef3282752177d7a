"""Which sums and moves may go on the 16-bit wire, and why the others may not."""

from __future__ import annotations

import math
from functools import cached_property

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.state import State
from bf16lower_passes.decisions import Reason
from bf16lower_passes.declarations import Collectives
from bf16lower_passes.formats import BF16
from bf16lower_passes.ir.nodes import Mark, Node, Value
from bf16lower_passes.ir.op_table import (
    COLLECTIVES,
    FLOAT_BYTES,
    HALF,
    MOVEMENT,
    PLAIN,
    SUMS_OF_TWO,
    Role,
)
from bf16lower_passes.ir.walks import downstream, operands_of, results_of, upstream, with_roles
from bf16lower_passes.sensitivity import Sensitivity
from bf16lower_passes.targets import HARDWARE

# An exponential or a sine would turn the wire's relative error into a much larger one.
_BENIGN = PLAIN | COLLECTIVES | {Role.FUNCTION}
# A gradient may hold this much of its weight, as an L2 penalty adds, and still be a gradient.
_TRACE_OF_STATE = 1 / 16

TOO_SMALL = Reason(
    "too-small", "it is smaller than min_collective_bytes", "lower min_collective_bytes"
)
ALREADY_NARROW = Reason("already-narrow", "it is 16 bits wide as written")
HIDDEN = Reason(
    "hidden-sharding",
    "an enclosing trace hides how automatic axes shard the arguments, so XLA's collectives stay",
    "decorate the outermost jitted function",
)
_ONLY_MOVED = Reason(
    "only-moved",
    "it is only moved, and neither comes from nor goes to a matmul or convolution",
    "cast it to bf16 yourself if that is enough",
)
_ACCUMULATED = Reason(
    "accumulated", "a loop only accumulates it, so XLA sends it once, after the loop"
)


class Eligibility:
    """Judges what an op sends. Ask before editing the program."""

    def __init__(self, program: Program, options: Collectives) -> None:
        self._program, self._options = program, options
        self._sensitivity = Sensitivity(program, options.keep, options.state, options.narrow)
        self._state_share = StateShare(program, options.state)
        self.keep = self._sensitivity.keep

    def against_sum(self, node: Node, elements: int, devices: int, shards: int) -> Reason | None:
        """`node` adds up `elements` from each of `devices`, into a total of so many `shards`."""
        reason = self._against(node, node.output, elements, devices)
        # XLA moves an all-reduce out of a loop, but not a reduce-scatter.
        is_hoisted = shards == 1 and HARDWARE[self._options.target].hoists_accumulated_sums
        return reason or (_ACCUMULATED if is_hoisted and self._is_accumulated(node) else None)

    def against_move(self, node: Node, value: Value, elements: int) -> Reason | None:
        """`node` needs `value` from other devices."""
        if reason := self._against(node, value, elements, 1):
            return reason
        is_near = (
            value.dtype in HALF
            or node.role is Role.CONTRACTION
            or (node.role is Role.SCATTER_ADD and value is not node.output)  # In place of a sum.
            or value in self._from_contractions
            or node.output in self._to_contractions
        )
        return None if is_near else _ONLY_MOVED

    def was_f32(self, value: Value) -> bool:
        return value.dtype == "f32" or value in self._narrowed

    def _against(self, node: Node, value: Value, elements: int, terms: int) -> Reason | None:
        if not value.is_float:
            text = f"its elements are {value.dtype}, and only floats are compressed"
            return Reason("not-f32", text)
        if value.dtype == "f64":
            return Reason("not-f32", "its elements are f64, and only f32 is narrowed")
        if not (value.is_static and node.output.is_static):
            text = "its size is known only at run time"
            return Reason("dynamic-size", text, "export it with static shapes")
        is_small = elements * FLOAT_BYTES[value.dtype] < self._smallest(value)
        if not elements or (is_small and not (terms > 1 and node.has(Mark.STORED))):
            return TOO_SMALL
        if reason := self.keep.reason(node):
            return reason
        if self._state_share.of(node) * terms > _TRACE_OF_STATE:
            return Reason("state", "it is state on its way to its updated result")
        if value.dtype in HALF:
            return None  # Moving it rounds nothing, and an f32 addition only gains bits.
        return self._reason_to_keep(node, value, terms)

    def _reason_to_keep(self, node: Node, value: Value, terms: int) -> Reason | None:
        sensitivity = self._sensitivity
        if sensitivity.narrow.covers(node):
            return None
        # Unlike the cast of a matmul's operand, the wire does not saturate.
        if reason := sensitivity.reason_in_contents(value, BF16):
            return reason
        if value is not node.output:
            return sensitivity.reason_to_keep(value, BF16, reader=node)
        if node.role is not Role.CONTRACTION:  # Its terms are its inputs' elements.
            for term in node.inputs[-1:] if node.role is Role.SCATTER_ADD else node.data[:1]:
                if reason := sensitivity.reason_in_contents(term, BF16):
                    return reason
        return sensitivity.reason_to_keep(value, BF16, as_terms=terms > 1)

    def _smallest(self, value: Value) -> int:
        """An operand that autocast narrowed counts with the size that the program gave it."""
        smallest = self._options.min_collective_bytes
        return smallest // 2 if value.dtype in HALF and value in self._narrowed else smallest

    @cached_property
    def _narrowed(self) -> set[Value]:
        casts = self._program.with_role(Role.CAST)
        narrow = [n.output for n in casts if n.output.dtype in HALF and n.inputs[0].dtype == "f32"]
        narrow += results_of(
            n for n in self._program.with_role(Role.CONTRACTION) if n.has(Mark.STORED)
        )
        return downstream(narrow, with_roles(MOVEMENT))

    @cached_property
    def _from_contractions(self) -> set[Value]:
        results = [node.output for node in self._program.with_role(Role.CONTRACTION)]
        return downstream(results, with_roles(_BENIGN | {Role.EXPONENTIAL}))

    @cached_property
    def _to_contractions(self) -> set[Value]:
        return upstream(operands_of(self._program.with_role(Role.CONTRACTION)), with_roles(_BENIGN))

    def _is_accumulated(self, node: Node) -> bool:
        """Whether a loop does nothing with the result but add it to a carry that it never reads."""
        scalars, value = self._program.scalars, node.output
        is_added = False
        while len(value.users) == 1:
            (user,) = value.users
            if user.is_carry:
                inside = user.outputs[1]
                return is_added and len(inside.users) == 1 and user.inputs[1] is value
            is_scaled = not scalars.uniform.isdisjoint(user.inputs)
            is_linear = (
                user.role is Role.CAST
                or user.name == "negate"
                or (user.name in ("multiply", "divide") and is_scaled)
            )
            if user.name in SUMS_OF_TWO:
                is_added |= any(v.producer.is_carry and v.block is node.block for v in user.inputs)
            elif user.role is not Role.LAYOUT and (is_added or not is_linear):
                return False
            value = user.output
        return False


# How much of a value is state. State must cross the wire exactly, but a gradient need not.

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
        """The state's share of each value, where its copies are averaged, as in local SGD."""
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
