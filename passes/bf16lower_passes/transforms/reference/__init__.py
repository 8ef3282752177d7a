"""Make the program that results are judged against: all in f32, with exact matmuls."""

from dataclasses import dataclass

from bf16lower_passes.analysis.arithmetic import Arithmetic
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.declarations import Pass, UpcastSoftmaxXent
from bf16lower_passes.formats import FORMATS
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import HALF, Role
from bf16lower_passes.rewrites.kernel_calls import map_kernel
from bf16lower_passes.rewrites.widen_all import widen_all


@dataclass(frozen=True)
class Reference(Pass):
    """Its results are rounded once, to the types that they had."""

    stem = "reference"

    def stages(self) -> tuple[Pass, ...]:
        # That pass gives a 16-bit random draw more bits, and both programs must draw alike.
        return (UpcastSoftmaxXent(memory=False), self)


def run(program: Program, options: Reference) -> None:
    from bf16lower_kernels import probes

    meant = [node.output for node in program.with_role(Role.CAST) if _is_meant(program, node)]
    dtypes = widen_all(program)
    for value in filter(dtypes.__contains__, meant):
        format = FORMATS[dtypes[value]]
        bits = {"exponent": format.exponent_bits, "mantissa": format.mantissa_bits}
        map_kernel(program, value, probes.round_to, **bits)
    for node in program.with_role(Role.CONTRACTION):
        if all(value.dtype == "f32" for value in node.inputs[:2]):
            program.remove_attribute(node, "algorithm")
            program.set_attribute(node, "precision_config", contraction.highest_precision(node))


def _is_meant(program: Program, cast: Node) -> bool:
    """Whether the program rounds on purpose: it subtracts the rounded value from its source."""
    narrows = cast.output.dtype in HALF and cast.inputs[0].dtype == "f32"
    return narrows and program.analysis(Arithmetic).is_subtracted_from_source(cast)
