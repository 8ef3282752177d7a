"""The narrow arguments that could be state, although nothing in the program says that they are."""

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.state.finding import State
from bf16lower_passes.decisions import Source
from bf16lower_passes.ir.locations import source_of
from bf16lower_passes.ir.nodes import Value
from bf16lower_passes.ir.op_table import ELEMENTWISE, REDUCTIONS, Role
from bf16lower_passes.ir.walks import walk


def updated_arguments(program: Program) -> dict[str, Source | None]:
    """The paths of those from which a result of their type is computed elementwise, and where."""
    found: dict[str, Value] = {}
    for dtype in ("bf16", "f16"):
        state = State(program, dtype, None, through=ELEMENTWISE | REDUCTIONS)
        found |= {piece.name: piece.value for piece in (*state.pieces, *state.near_misses)}
    entry = program.entries[0]
    for number, argument in enumerate(entry.body.arguments):
        if argument.dtype.startswith("f8"):  # No pass takes those for floats.
            computed = [v for v in walk([argument], _mapped) if v.producer.role is Role.ARITHMETIC]
            reached = set(walk(computed, _mapped)).intersection(entry.results)
            for result in (v for v in reached if v.handle.type == argument.handle.type):
                found[entry.argument_path(number)] = result
    return {path: source_of(value.producer.op.location) for path, value in found.items()}


def _mapped(value: Value) -> list[Value]:
    return [user.output for user in value.users if user.role in ELEMENTWISE]
