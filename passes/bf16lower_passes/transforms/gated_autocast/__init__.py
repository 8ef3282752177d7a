"""Autocast whose matmuls are switched at run time, so that `tune` compiles only once.

The words of the key after its second are the switches.
"""

from dataclasses import asdict, dataclass

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.declarations import Autocast, Pass, Pipeline
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Place
from bf16lower_passes.rewrites.kernel_calls import call_kernel
from bf16lower_passes.rewrites.region_operands import Reach
from bf16lower_passes.transforms.autocast import OPERAND_DTYPES


@dataclass(frozen=True)
class GatedAutocast(Autocast):
    stem = "gated_autocast"

    gated: tuple[str, ...] = ()


def with_gates(pipeline: Pipeline, gated: tuple[str, ...]) -> list[Pass]:
    return [
        GatedAutocast(**asdict(stage), gated=gated) if isinstance(stage, Autocast) else stage
        for stage in pipeline.stages()
    ]


def run(program: Program, options: GatedAutocast) -> None:
    from bf16lower_kernels.rounding import round_if

    nodes = {identifier: node for node, identifier in program.ids.items()}
    switches = program.entries[0].body.arguments[-1]
    dtype = OPERAND_DTYPES[options.compute]
    reach = Reach(program)
    for number, identifier in enumerate(options.gated):
        node = nodes[identifier]
        words = reach.within(node.block, switches)
        place = Place.before(node)
        program.set_attribute(node, "precision_config", contraction.highest_precision(node))
        for index, operand in enumerate(node.inputs[:2]):
            inputs = [program.convert(place, operand, "f32"), words]
            (gated,) = call_kernel(program, place, round_if, inputs, word=2 + number, dtype=dtype)
            program.set_input(node, index, gated)
