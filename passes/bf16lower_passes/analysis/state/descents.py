"""Which sums add to an array something that derives from its own gradient."""

from bf16lower_passes.analysis.gradients import backward_results
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import other_input, solve, walk


class Descents:
    """`seeds` are the arrays in question, each with a bit of its own."""

    def __init__(self, program: Program, seeds: dict[Value, int]) -> None:
        self._backward = set(backward_results(program)) if seeds else set()
        # Through comparisons too: Rprop takes only the sign of a gradient.
        self._derived = set(walk(self._backward, _following))
        self._read = dict(seeds)  # For each value, the seeds that it is computed from.
        if self._backward:
            users = (user for value in seeds for user in value.users)
            solve(program.in_order(), users, self._update)

    def moved_by(self, total: Node, value: Value) -> int:
        """The seeds of whose gradient the other term of this sum derives."""
        term = other_input(total, value)
        is_update = term in self._derived and value not in self._derived
        return self._read.get(term, 0) if is_update and total.output not in self._backward else 0

    def _update(self, node: Node) -> list[Value]:
        read = self._read
        joined, changed = 0, []
        for value in node.inputs:
            joined |= read.get(value, 0)
        for value in node.outputs:
            if (before := read.get(value, 0)) | joined != before:
                read[value] = before | joined
                changed.append(value)
        return changed


def _following(value: Value) -> list[Value]:
    """Not into the next trip of a loop, where the updated weights would count as a gradient."""
    found = []
    for user in value.users:
        if user.name == "while" and user.is_carry and user.inputs[1] is value:
            if value.producer.name == "dynamic_update_slice":  # As a tiled head's cotangent is.
                found.append(user.outputs[2])
        elif user.role is not Role.CONTRACTION:
            found += user.outputs
    return found
