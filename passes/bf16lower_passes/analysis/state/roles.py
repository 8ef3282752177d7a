"""What each argument of a step is to it."""

from typing import Literal

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.state.finding import State, narrow_dtypes
from bf16lower_passes.ir.op_table import ELEMENTWISE, MOVEMENT, Role
from bf16lower_passes.ir.walks import operands_of, upstream, with_roles

ArgumentRole = Literal["multiplied", "state", "moment"]


def argument_roles(program: Program) -> dict[str, ArgumentRole]:
    """By their paths. A moment is state that no matmul or lookup reads, and moves some other."""
    entry = program.entries[0]
    arguments = entry.body.arguments
    tables = [node.inputs[0] for node in program.in_order() if node.name == "gather"]
    operands = [*operands_of(program.with_role(Role.CONTRACTION)), *tables]
    multiplied = upstream(operands, with_roles(MOVEMENT | {Role.CAST}))
    roles: dict[int, ArgumentRole] = {
        n: "multiplied" for n, v in enumerate(arguments) if v in multiplied
    }
    states = (program.analysis(State, dtype, None) for dtype in ("f32", *narrow_dtypes(program)))
    pieces = [piece for state in states for piece in state.pieces]
    weights = [piece.value for piece in pieces if piece.argument in roles]
    steering = upstream(weights, with_roles(ELEMENTWISE | MOVEMENT))
    for piece in pieces:
        is_moment = piece.argument not in roles and arguments[piece.argument] in steering
        roles[piece.argument] = "moment" if is_moment else "state"
    return {entry.argument_path(number): role for number, role in roles.items()}
