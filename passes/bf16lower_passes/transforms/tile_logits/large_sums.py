"""Add a tile's part of the weights' gradient a slice at a time, where it outweighs the tile."""

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import VIEWS, Role
from bf16lower_passes.ir.walks import origin
from bf16lower_passes.rewrites.tiling.rows import ALIGNED, Tiling

_SLICE_ELEMENTS = 2**20


@exact(Rewrite.SLICED_SUMS)
def add_in_slices(program: Program, total: Value, logits: int) -> None:
    """`total` comes out of the loops over tiles, each of which has that many `logits`."""
    link = origin(total, (Role.CAST,)).producer
    while link.is_carry and total.size > max(logits, 4 * _SLICE_ELEMENTS):
        if (add := link.inputs[1].producer).name == "add":
            _slice(program, add)
        link = link.inputs[0].producer  # The last few rows have a loop of their own.


def _slice(program: Program, add: Node) -> None:
    held, part = add.inputs
    ops = [part.producer]
    while ops[0].role in VIEWS and len(ops[0].output.users) == 1:
        ops.insert(0, ops[0].inputs[0].producer)
    if ops[0].role is not Role.CONTRACTION or len(ops[0].output.users) > 1:
        return
    axis = max(range(len(part.shape)), key=part.shape.__getitem__)
    if tiling := Tiling.along(ops, part, axis):
        step = tiling.step_for(_SLICE_ELEMENTS / part.size, ALIGNED)
        (joined,) = tiling.apply(program, step, onto=[held])
        program.replace(add.output, joined)
        program.erase(add)
