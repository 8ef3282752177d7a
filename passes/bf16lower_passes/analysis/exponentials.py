"""Which exponentials and logs magnify the error of their input."""

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import Role


def magnifies_errors(program: Program, node: Node) -> bool:
    return node.role is Role.EXPONENTIAL and not _is_in_sigmoid(program, node)


def _is_in_sigmoid(program: Program, exponential: Node) -> bool:
    """1 / (1 + e) on its own is as accurate as its input, and so is select(1, e) / (1 + e)."""
    known, power = program.scalars.known, exponential.output

    def is_side_of_fraction(node: Node) -> bool:
        side = {"select": 0, "add": 1}.get(node.name)
        if side is None or any(known.get(value) != 1 for value in node.data if value is not power):
            return False
        return all(u.name == "divide" and u.inputs[side] is node.output for u in node.output.users)

    is_denominator = any(user.name == "add" for user in power.users)
    return (
        exponential.name == "exponential"
        and is_denominator
        and all(map(is_side_of_fraction, power.users))
    )
