"""Change a program's inputs in their last few bits, to see how far f32 itself then moves."""

from dataclasses import dataclass

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.declarations import Pass
from bf16lower_passes.formats import FORMATS
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.rewrites.kernel_calls import map_kernel


@dataclass(frozen=True)
class Perturb(Pass):
    """Each element moves by up to `share` of itself, and alike in any program that it goes into."""

    stem = "perturb"

    share: float


def run(program: Program, options: Perturb) -> None:
    from bf16lower_kernels.probes import perturb

    given = [value for entry in program.entries for value in entry.body.arguments]
    users = (user for value in given if value.dtype in FORMATS for user in value.users)
    widened = [user.output for user in users if user.role is Role.CAST]
    inputs = [value for value in given + widened if value.dtype == "f32" and value.shape]
    # A program that makes all its data from a seed has only its matmuls to perturb.
    products = [node.output for node in program.with_role(Role.CONTRACTION)]
    for value in inputs or [value for value in products if value.dtype == "f32"]:
        map_kernel(program, value, perturb, share=options.share)
