"""Make constants again of the masks and positions that JAX passes as arguments."""

from collections.abc import Sequence

import numpy as np

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir.nodes import Place, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import walk
from bf16lower_passes.rewrites.tiling.region import Region
from bf16lower_passes.rewrites.tiling.steps import step_of

_MOST_BYTES = 2**24  # A larger constant would slow the compiler, and swell the executable.


@exact(Rewrite.INLINED_MASKS)
def inline_masks(program: Program, regions: Sequence[Region]) -> None:
    """Only the closed-over arrays from which the regions' masks and biases are computed."""
    if not (regions and program.caller and program.caller.constants):
        return
    entry = program.entries[0]
    arguments = enumerate(entry.body.arguments)
    hoisted = [value for n, value in arguments if entry.attribute("arg_attrs", n, "jax.const")]
    if len(hoisted) != len(program.caller.constants):
        return

    def preceding(value: Value) -> tuple[Value, ...]:
        step = None if value.producer.role is Role.CONTRACTION else step_of(program, value)
        return step.inputs if step else ()

    members = (node for region in regions for node in region.members)
    read = set(
        walk((v for n in members if n.role is not Role.CONTRACTION for v in n.inputs), preceding)
    )
    for value, array in zip(hoisted, program.caller.constants, strict=True):
        is_readable = value.dtype in ("i1", "i32", "f32") and getattr(
            array, "is_fully_addressable", True
        )
        if value in read and is_readable and np.asarray(array).nbytes <= _MOST_BYTES:
            constant = program.constant(Place.after(value), np.ascontiguousarray(array))
            if (constant.shape, constant.dtype) == (value.shape, value.dtype):
                program.replace(value, constant)
