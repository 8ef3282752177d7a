"""How each result of a program is to be judged against its f32 value.

Ordinary rounding moves a forward value by under 1%, a gradient by up to a half, and generated
tokens without bound. So one limit cannot serve all, and dataflow tells which applies.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from bf16lower_passes.analysis.gradients import Gradients, named_backward_results
from bf16lower_passes.analysis.program import Entry, Program
from bf16lower_passes.analysis.state import State
from bf16lower_passes.ir.locations import name_of
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import HALF, MOVEMENT, VIEWS, Role
from bf16lower_passes.ir.walks import all_after, downstream, origin, other_input, results_of, walk

_EXACT = MOVEMENT | {Role.CONSTANT, Role.ARGUMENT, Role.SELECT, Role.BUFFER, Role.COLLECTIVE_MOVE}


@dataclass(frozen=True)
class ResultKind:
    """How one result is judged.

    Attributes:
        measure: "distance" is the relative L2 error; "share", that of the elements which differ;
            "direction", the cosine of all such results together; "tally", the error against
            `scale`; and "none" looks only for new NaNs and infinities.
        argument: the path of the argument that it updates. Then only the change is judged.
        may_flip: a ranking or a threshold comes before it, so a few elements may be far off.
        scale: the largest value that a tally, such as an accuracy, can have.
        handles_overflow: it comes from a gradient that the program tests for infinities, as it
            does to find a float16 loss scale.
    """

    measure: Literal["distance", "share", "direction", "tally", "none"] = "distance"
    argument: str = ""
    may_flip: bool = False
    scale: float = 0
    handles_overflow: bool = False


def result_kinds(program: Program, entry: Entry) -> list[ResultKind]:
    """One for each result that is an array."""
    flow = _Flow(program)
    updated = {
        piece.result: piece.name
        for dtype in ("f32", "bf16", "f16")
        for state in [program.analysis(State, dtype, None)]
        for piece in (*state.near_misses, *state.widened, *state.pieces)
        if piece.entry is entry
    }
    results = enumerate(entry.results)
    return [flow.kind(value, updated.get(index, "")) for index, value in results if value.dtype]


def rounds_anything(program: Program) -> bool:
    """Whether any value is rounded to 16 bits, and not just held in them."""
    return any(v.dtype in HALF and _rounds(v.producer) for v in program.values.values())


def _is_inexact(value: Value) -> bool:
    return value.dtype.startswith(("f", "bf", "complex"))


class _Flow:
    def __init__(self, program: Program) -> None:
        self._program = program
        nodes = program.in_order()
        rounded = [
            value
            for node in nodes
            for value in node.outputs
            if node.role is Role.CONTRACTION or (value.dtype in HALF and _rounds(node))
        ]
        self._smooth = downstream(rounded, lambda *_: True)
        affected = all_after(rounded)
        self._decisions = {n for n in nodes if _decides(n) and not affected.isdisjoint(n.data)}
        self._decided = all_after(_choices(self._decisions))
        self._flipping = all_after(_choices(filter(self._is_sharp, self._decisions)))
        self._gradients = all_after(_cotangents(program))
        # The noise of stochastic rounding adds up over a loop's trips, and has no direction.
        state = program.analysis(State, "bf16", None)
        self._wandering = all_after(value for value in state.path if value.producer.is_carry)
        tests = (node for node in program.with_role(Role.COMPARE) if node.name == "is_finite")
        self._tests_gradients = any(node.inputs[0] in self._gradients for node in tests)
        self._generated = all_after(self._fed_back())
        self._tallies = all_after(
            node.output
            for node in program.with_role(Role.SUM, Role.COLLECTIVE_SUM, Role.SCATTER_ADD)
            if node.output in self._decided and node.output not in self._smooth
        )

    def kind(self, value: Value, argument: str) -> ResultKind:
        handles_overflow = self._tests_gradients and value in self._gradients
        return replace(self._kind(value, argument), handles_overflow=handles_overflow)

    def _kind(self, value: Value, argument: str) -> ResultKind:
        is_discrete = value in self._decided and value not in self._smooth
        is_step = value in self._gradients or value in self._wandering
        if _is_inexact(value) and is_step and not is_discrete:
            return ResultKind("direction", argument)
        if value in self._generated or self._counts_trips(value):
            return ResultKind("none")
        if is_discrete and value in self._tallies and value.size == 1:
            scale = self._largest(value)
            return ResultKind("tally", scale=scale) if 0 < scale < math.inf else ResultKind("none")
        if _is_inexact(value) or _is_quantized(value) or (is_discrete and _is_histogram(value)):
            return ResultKind(may_flip=is_discrete or value in self._flipping)
        return ResultKind("share")

    def _is_sharp(self, decision: Node) -> bool:
        """A ReLU's sign test and a test for NaN flip too, but the result hardly moves."""
        if decision.name != "compare":
            return True
        is_order = "NE" not in (way := str(decision.attribute("comparison_direction")))
        bounds = (abs(self._program.scalars.known.get(value, 1)) for value in decision.inputs)
        return is_order and "EQ" not in way and {0, math.inf}.isdisjoint(bounds)

    def _fed_back(self) -> list[Value]:
        """The choices that later choices are made from, as generated tokens are."""
        contractions = self._program.with_role(Role.CONTRACTION)
        read = set(walk((v for n in contractions for v in n.inputs), lambda v: v.producer.inputs))
        carried = [
            value
            for link in self._program.with_role(Role.LINK)
            for value in link.outputs
            if link.is_carry and not _is_inexact(value) and value in self._flipping
        ]
        found = [value for value in carried if value in read]
        for entry in self._program.entries:  # Or the loop is unrolled.
            for result in entry.results:
                if result in self._flipping and not _is_inexact(result):
                    made = walk([result], _integer_inputs)
                    choices = [v for v in made if v.producer in self._decisions and v in read]
                    found += choices if len(choices) > 1 else []
        return found

    def _counts_trips(self, value: Value) -> bool:
        """Whether it is an integer that a loop carries, whose trips rounding can change."""
        link = origin(value, VIEWS).producer
        if _is_inexact(value) or not link.is_carry:
            return False
        loop = link.wire(0)[0]
        return loop.regions[0].terminator.inputs[0] in self._decided

    def _largest(self, tally: Value) -> float:
        """A bound on a sum of booleans that is then only scaled."""
        known, bound = self._program.scalars.known, 1.0
        while tally.dtype != "i1":
            node = tally.producer
            if node.name == "reduce" and node.role is Role.SUM:
                bound *= node.inputs[0].size / max(node.output.size, 1)
            elif node.name == "divide" and known.get(node.inputs[1]):
                bound /= abs(known[node.inputs[1]])
            elif node.name == "multiply" and (factors := [v for v in node.inputs if v in known]):
                bound, tally = bound * abs(known[factors[0]]), other_input(node, factors[0])
                continue
            elif node.role not in VIEWS:
                return math.inf
            tally = node.inputs[0]
        return bound


def _rounds(node: Node) -> bool:
    if node.role is Role.CAST:
        return node.inputs[0].dtype not in ("i1", node.output.dtype)
    return node.role not in _EXACT


def _decides(node: Node) -> bool:
    """Whether it makes an integer or a boolean from floats."""
    if node.role is Role.LINK or node.name in ("is_finite", "bitcast_convert"):
        return False
    return bool(node.data) and any(v.dtype and not _is_inexact(v) for v in node.outputs)


def _choices(decisions: Iterable[Node]) -> list[Value]:
    return [value for value in results_of(decisions) if not _is_inexact(value)]


def _integer_inputs(value: Value) -> list[Value]:
    return [each for each in value.producer.inputs if not _is_inexact(each)]


def _cotangents(program: Program) -> list[Value]:
    """Dataflow alone takes `a @ p @ a.T` for a gradient, so JAX's names overrule it."""
    is_named = any(name_of(n.op.location) for n in program.with_role(Role.CONTRACTION))
    is_forward = is_named and not named_backward_results(program)
    return [] if is_forward else program.analysis(Gradients).cotangents


def _is_quantized(value: Value) -> bool:
    """Pixels or samples, for which being off by one is ordinary."""
    cast = origin(value).producer
    return (
        value.dtype in ("i8", "ui8", "i16", "ui16") and cast.role is Role.CAST and bool(cast.data)
    )


def _is_histogram(value: Value) -> bool:
    return origin(value, VIEWS).producer.role in (Role.SUM, Role.SCATTER_ADD)
