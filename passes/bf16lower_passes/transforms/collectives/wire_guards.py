"""Which data must cross the wire exactly, and why."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bf16lower_passes.analysis.program import Keep, Program
from bf16lower_passes.analysis.scalars import f32_table
from bf16lower_passes.analysis.state import State
from bf16lower_passes.declarations import Collectives
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import (
    COLLECTIVES,
    FLOAT_BYTES,
    FLOAT_MAX,
    HALF,
    MOVEMENT,
    PLAIN,
    Role,
)
from bf16lower_passes.ir.walks import downstream, other_input, upstream, with_roles
from bf16lower_passes.sensitivity.fragility import magnifies_errors
from bf16lower_passes.sensitivity.guards import Guards
from bf16lower_passes.targets import ACCELERATORS
from bf16lower_passes.transforms.autocast.narrowing import holding_huge_constants

_MAKES_WHOLE = frozenset(
    {"floor", "ceil", "round_nearest_even", "round_nearest_afz", "sign", "iota", "dynamic_iota"}
)
_KEEPS_WHOLE = (
    PLAIN | COLLECTIVES | {Role.SUM, Role.EXTREME, Role.SCATTER_ADD, Role.CONTRACTION, Role.BUFFER}
)
# An exponential or a sine would turn the wire's relative error into a much larger one.
_BENIGN = PLAIN | COLLECTIVES | {Role.FUNCTION}
# A gradient may hold this much of its weight, as an L2 penalty adds, and still be a gradient.
_TRACE_OF_STATE = 1 / 16


@dataclass(frozen=True)
class Refusal:
    reason: str
    remedy: str = ""


TOO_SMALL = Refusal("it is smaller than min_collective_bytes", "lower min_collective_bytes")
ALREADY_NARROW = Refusal("it is 16 bits wide as written")
HIDDEN = Refusal(
    "an enclosing trace hides how automatic axes shard the arguments, so XLA's collectives stay",
    "decorate the outermost jitted function",
)


class WireGuards:
    """Ask before editing the program. Each analysis runs only if a large collective needs it."""

    def __init__(self, program: Program, options: Collectives) -> None:
        self._program, self._options = program, options
        self.keep = Keep(program, options.keep)

    def against_sum(self, node: Node, elements: int, devices: int) -> Refusal | None:
        """`node` adds up `elements` from each of `devices`."""
        refusal = self._against(node, node.output, elements, devices)
        if refusal is None and self._options.target in ACCELERATORS and self._is_accumulated(node):
            return Refusal("a loop only accumulates it, so XLA sends it once, after the loop")
        return refusal

    def against_move(self, node: Node, value: Value, elements: int) -> Refusal | None:
        """`node` needs `value` from other devices."""
        if refusal := self._against(node, value, elements, 1):
            return refusal
        is_near = (
            value.dtype in HALF
            or node.role is Role.CONTRACTION
            or (node.role is Role.SCATTER_ADD and value is not node.output)  # In place of a sum.
            or value in self._from_contractions
            or node.output in self._to_contractions
        )
        reason = "it is only moved, and neither comes from nor goes to a matmul or convolution"
        return None if is_near else Refusal(reason, "cast it to bf16 yourself if 8 bits are enough")

    def _against(self, node: Node, value: Value, elements: int, terms: int) -> Refusal | None:
        if not value.is_float:
            return Refusal(f"its elements are {value.dtype}, and only floats are compressed")
        if value.dtype == "f64":
            return Refusal("its elements are f64, and only f32 is narrowed")
        if not (value.is_static and node.output.is_static):
            return Refusal("its size is known only at run time", "export it with static shapes")
        is_ours = terms > 1 and node in self._program.rounded_results  # It was an f32 sum.
        if not elements or (
            elements * FLOAT_BYTES[value.dtype] < self._smallest(value) and not is_ours
        ):
            return TOO_SMALL
        if reason := self.keep.reason(node):
            return Refusal(reason, "take it out of keep or keep_f32")
        share = self._state.get(node.output, 0)
        if node.role is Role.SUM:
            share = self._averaged_state.get(node.output, 0)
        if share * terms > _TRACE_OF_STATE:
            return Refusal("it is state on its way to its updated result")
        if (
            value.dtype in HALF
            and node.role is not Role.COLLECTIVE_SUM
            and value is not node.output
        ):
            return None  # Moving it rounds nothing.
        if value not in self._fractions:
            return Refusal("it holds counts, which 8 bits cannot tell apart")
        if value.dtype in HALF:
            return None  # An f32 addition only gains bits.
        if reason := self._program.analysis(Guards).reason(node):
            return Refusal(reason)
        if node.output in self._scores and (terms > 1 or node.role is not Role.CONTRACTION):
            return Refusal("it goes on to an exponential or a ranking, which magnify its error")
        if terms > 1 and self._is_subtracted(node):
            return Refusal("it is a mean that is subtracted from its own data or from another")
        if value in self._beside_exact or node.output in self._beside_exact:
            return Refusal("it belongs to a matmul or convolution that needs every bit")
        if not self._huge.isdisjoint((value, *node.data)):
            return Refusal("it may hold a constant that is too large for bf16")
        return None

    def _smallest(self, value: Value) -> int:
        """An operand that autocast narrowed counts with the size that the program gave it."""
        smallest = self._options.min_collective_bytes
        return smallest // 2 if value.dtype in HALF and value in self._narrowed else smallest

    def was_f32(self, value: Value) -> bool:
        return value.dtype == "f32" or value in self._narrowed

    @cached_property
    def _narrowed(self) -> set[Value]:
        casts = self._program.with_role(Role.CAST)
        narrow = [n.output for n in casts if n.output.dtype in HALF and n.inputs[0].dtype == "f32"]
        narrow += [node.output for node in self._program.rounded_results if node.outputs]
        return downstream(narrow, with_roles(MOVEMENT))

    @cached_property
    def _state(self) -> dict[Value, float]:
        """For each value on the way from state to its result, a bound on the state's factor in it.

        bf16 state counts too: its update is to be rounded once, and stochastically.
        """
        program = self._program
        analyses = [program.analysis(State, t, self._options.state) for t in ("f32", "bf16")]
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
        named, sums = self._options.state, frozenset({Role.SUM})
        analyses = [State(self._program, t, named, through=sums) for t in ("f32", "bf16")]
        # State that is multiplied by data on its way is part of a gradient.
        return {v: factor for v, factor in self._factors(analyses).items() if factor < math.inf}

    def _factors(self, analyses: list[State]) -> dict[Value, float]:
        factors = {value: 1.0 for state in analyses for value in state.path}
        for node in self._program.in_order():
            if node.outputs and node.output in factors and not node.is_carry:
                factor = _factor_of_state(node, factors, self._program.scalars.known)
                factors.update((value, factor) for value in node.outputs if value in factors)
        return factors

    @cached_property
    def _scores(self) -> set[Value]:
        program = self._program
        readers = [n for n in program.in_order() if magnifies_errors(program, n) or _ranks(n)]
        return upstream(_operands(readers), with_roles(PLAIN | COLLECTIVES))

    def _is_subtracted(self, total: Node) -> bool:
        """Such a difference is small beside the mean, and so beside the mean's rounding."""

        def through_sums(node: Node, value: Value) -> bool:
            return node.role is Role.SUM or self._only_scales(node, value)

        uniform = self._program.scalars.uniform
        others = [
            other_input(user, value)
            for value in downstream(total.outputs, self._only_scales)
            for user in value.users
            if user.name == "subtract" and user.output not in self._state
        ]
        sources = upstream(others, self._only_scales) - uniform
        is_mean = any(v.producer.role in (Role.SUM, Role.COLLECTIVE_SUM) for v in sources)
        return is_mean or bool(sources and sources & upstream(total.data, through_sums))

    def _only_scales(self, node: Node, value: Value) -> bool:
        if node.role in MOVEMENT or node.role in COLLECTIVES:
            return True
        uniform = self._program.scalars.uniform
        return node.role in PLAIN and all(v is value or v in uniform for v in node.data)

    @cached_property
    def _huge(self) -> set[Value]:
        return holding_huge_constants(self._program, FLOAT_MAX["bf16"])

    @cached_property
    def _fractions(self) -> set[Value]:
        """The floats that may be other than whole numbers."""
        program = self._program
        sources = [
            value
            for value in program.values.values()
            if value.is_float and self._makes_fractions(value.producer)
        ]
        return downstream(sources, lambda node, _: node.name not in _MAKES_WHOLE)

    def _makes_fractions(self, node: Node) -> bool:
        if node.role is Role.CONSTANT:
            number, table = self._program.scalars.known.get(node.output), f32_table(node)
            if table is not None:  # The first few elements settle it for weights.
                return any(np.any(part != np.round(part)) for part in (table[:64], table))
            return number is None or not number.is_integer()
        if node.name in _MAKES_WHOLE or node.name in ("abs", "chlo.square"):
            return False
        return node.role not in _KEEPS_WHOLE or node.name == "divide"

    @cached_property
    def _from_contractions(self) -> set[Value]:
        results = [node.output for node in self._program.with_role(Role.CONTRACTION)]
        return downstream(results, with_roles(_BENIGN | {Role.EXPONENTIAL}))

    @cached_property
    def _to_contractions(self) -> set[Value]:
        return upstream(_operands(self._program.with_role(Role.CONTRACTION)), with_roles(_BENIGN))

    @cached_property
    def _beside_exact(self) -> set[Value]:
        """The operands and results, up to layout and scale, of contractions that stay exact."""
        program = self._program
        guards = program.analysis(Guards)
        exact = [
            node
            for node in program.with_role(Role.CONTRACTION)
            if contraction.asks_for_precision(node) or self.keep.reason(node) or guards.reason(node)
        ]
        results, passable = [node.output for node in exact], self._only_scales
        return upstream(_operands(exact), passable) | downstream(results, passable)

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
            is_linear = user.role is Role.CAST or (
                user.name in ("multiply", "divide") and is_scaled
            )
            if user.name == "add":
                is_added |= any(v.producer.is_carry and v.block is node.block for v in user.inputs)
            elif user.role is not Role.LAYOUT and (is_added or not is_linear):
                return False
            value = user.output
        return False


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
    copies = (
        node.role in MOVEMENT | COLLECTIVES | {Role.CAST, Role.SELECT, Role.SUM}
        or node.name == "negate"
    )
    return max(carried) if copies else math.inf


def _ranks(node: Node) -> bool:
    is_argmax = node.name == "reduce" and len(node.outputs) > 1
    return is_argmax or node.name in ("sort", "chlo.top_k")


def _operands(nodes: Iterable[Node]) -> list[Value]:
    return [value for node in nodes for value in node.data]
