"""Find products that are fed back into products, with no nonlinearity between.

That happens round a loop, as in a Kalman filter, or in an unrolled chain, as in repeated squaring.
"""

from collections.abc import Iterator
from functools import cached_property

from bf16lower_passes.analysis.gradients import (
    Gradients,
    backward_results,
    named_backward_results,
    saved_array,
)
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir import locations
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import COLLECTIVES, MOVEMENT, VIEWS, Role
from bf16lower_passes.ir.walks import (
    all_after,
    downstream,
    is_light,
    loops_around,
    operands_of,
    origin,
    other_input,
    repeats,
    results_of,
    spread_bits,
    upstream,
    walk,
    with_roles,
)

# Attention takes both operands from earlier products twice in a row.
_SHORTEST_CHAIN = 3
_LINEAR = MOVEMENT | COLLECTIVES | {Role.CAST, Role.SUM, Role.SCATTER_ADD, Role.FACTORIZATION}


class Feedback:
    """The products that are fed back, with their transposes, and the ops `between` them."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._contractions = program.with_role(Role.CONTRACTION)
        self._derived = all_after(results_of(self._contractions))
        self._excused: set[Value] = set()
        found = []
        if self._in_cycles() or any(self._ends_of_chains()):
            # Only now is it worth reading every op's name.
            self._excused = self._from_gradients()
            found = self._fed_back()
        ahead = downstream(results_of(found), self._is_linear)
        behind = upstream(operands_of(found), self._is_linear)
        on_the_way = sorted({v.producer for v in ahead & behind}, key=lambda node: node.order)
        self.between = [node for node in on_the_way if node.role is not Role.CONTRACTION]
        self.products = found + self._transposes(found)

    def _fed_back(self) -> list[Node]:
        return list(dict.fromkeys(self._in_cycles() + self._in_chains()))

    def _is_linear(self, node: Node, value: Value) -> bool:
        """Whether `node` passes `value` on with no activation, gate or norm."""
        if node.role is Role.CONTRACTION:
            is_attention = any(v is not value and v in self._probabilities for v in node.inputs)
            return not is_attention and node.output not in self._excused
        if node.name in ("multiply", "divide"):
            is_divisor = node.name == "divide" and value is node.inputs[1]
            return not is_divisor and other_input(node, value) not in self._derived
        if node.role is Role.SELECT:  # A whole array may be chosen, as under `vmap` of a loop.
            choice = node.inputs[0]
            return choice not in self._derived or choice.size == 1 or repeats(choice.producer)
        return node.role in _LINEAR or node.name in ("add", "subtract", "negate")

    @cached_property
    def _probabilities(self) -> set[Value]:
        powers = results_of(n for n in self._program.in_order() if n.name == "exponential")
        totals = (
            u for v in downstream(powers, with_roles(VIEWS)) for u in v.users if u.role is Role.SUM
        )
        normalized = {origin(total.inputs[0], VIEWS) for total in totals}
        return downstream(normalized & self._derived, lambda n, _: is_light(n) and not n.is_carry)

    def _in_cycles(self) -> list[Node]:
        def passes(node: Node, value: Value) -> bool:
            return value.is_float and self._is_linear(node, value)

        looped = (node for node in self._contractions if loops_around(node))
        bits = {node.output: 1 << number for number, node in enumerate(looped)}
        behind = spread_bits(self._program.in_order(), bits, passes)
        return [
            node
            for node, bit in ((value.producer, bit) for value, bit in bits.items())
            if any(behind.get(value, 0) & bit and passes(node, value) for value in node.inputs)
        ]

    def _in_chains(self) -> list[Node]:
        chained = upstream(self._ends_of_chains(), self._is_linear)
        return [node for node in self._contractions if node.output in chained]

    def _ends_of_chains(self) -> Iterator[Value]:
        # For each value that comes from a product: how many on its way took both operands from one.
        depths: dict[Value, int] = {}
        for node in self._program.in_order():
            if node.role is not Role.CONTRACTION and depths.keys().isdisjoint(node.inputs):
                continue
            given = [depths[v] for v in node.inputs if v in depths and self._is_linear(node, v)]
            if node.role is Role.CONTRACTION and len(given) == 2:
                depths[node.output] = max(*given, min(given) + 1)
                if min(given) + 1 >= _SHORTEST_CHAIN:
                    yield node.output
            elif given or node.role is Role.CONTRACTION:
                for value in node.outputs:
                    if value.is_float:
                        depths[value] = max(given) if given else 0

    def _from_gradients(self) -> set[Value]:
        """A backward pass, and what shapes an optimizer's step from it, but not the next step."""

        def following(value: Value) -> list[Value]:
            return [
                output
                for user in value.users
                for output in user.outputs
                if user.name != "while"
                or not (user.is_carry and value is user.inputs[1])
                or output is user.outputs[2]
            ]

        has_names = any(locations.name_of(node.op.location) for node in self._contractions)
        results = named_backward_results if has_names else backward_results
        return set(walk(results(self._program), following))

    def _transposes(self, forward: list[Node]) -> list[Node]:
        """A backward pass is as exact as its forward pass."""
        if not forward:
            return []
        arrays = {saved_array(value) for node in forward for value in node.inputs[:2]}
        cotangents = set(self._program.analysis(Gradients).cotangents)
        return [
            node
            for node in self._contractions
            if not cotangents.isdisjoint(node.inputs)
            and any(saved_array(value) in arrays for value in node.inputs[:2])
        ]
