"""The narrow arguments that could be state, although nothing in the program says that they are."""

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.state.finding import State, narrow_dtypes
from bf16lower_passes.decisions import Source
from bf16lower_passes.ir.locations import source_of
from bf16lower_passes.ir.nodes import Value
from bf16lower_passes.ir.op_table import ELEMENTWISE, REDUCTIONS


def updated_arguments(program: Program) -> dict[str, Source | None]:
    """The paths of those from which a result of their type is computed elementwise, and where."""
    found: dict[str, Value] = {}
    for dtype in narrow_dtypes(program):
        state = State(program, dtype, None, through=ELEMENTWISE | REDUCTIONS)
        found |= {piece.name: piece.value for piece in (*state.pieces, *state.near_misses)}
    return {path: source_of(value.producer.op.location) for path, value in found.items()}
