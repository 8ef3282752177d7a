"""Round 16-bit values only on the source lines that a run-time range selects.

That finds the line which holds most of the error with one compile. The lines are numbered in the
order of this pass's decisions, and the third and fourth words of the key are the range.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.declarations import Pass
from bf16lower_passes.formats import FORMATS
from bf16lower_passes.ir import contraction, locations
from bf16lower_passes.ir.nodes import Place, Value
from bf16lower_passes.ir.op_table import MOVEMENT, Role
from bf16lower_passes.rewrites.kernel_calls import call_kernel
from bf16lower_passes.rewrites.noise import entry_of
from bf16lower_passes.rewrites.region_operands import RegionOperands
from bf16lower_passes.rewrites.widen_all import widen_all

_EXACT = MOVEMENT | {Role.SELECT, Role.EXTREME, Role.ARGUMENT, Role.BUFFER}


@dataclass(frozen=True)
class GateLines(Pass):
    """Compute all in f32, and put each rounding that was 16-bit behind its line's switch."""

    stem = "gate_lines"


def run(program: Program, options: GateLines) -> None:
    from bf16lower_kernels.probes import round_in_range

    dtypes = widen_all(program)
    lines: dict[object, list[Value]] = defaultdict(list)
    for value in dtypes:
        if value.producer.role not in _EXACT and entry_of(program, value.block) is not None:
            # One line of the user's may call all of a model's layers.
            sources = locations.sources_of(value.producer.op.location)
            line = tuple(source and (source.file, source.line) for source in sources)
            lines[line, program.scope_of(value.producer)].append(value)
    for node in program.with_role(Role.CONTRACTION):
        if node.attribute("algorithm") is None:
            program.set_attribute(node, "precision_config", contraction.highest_precision(node))
    key, operands = program.entries[0].body.arguments[-1], RegionOperands(program)
    for number, values in enumerate(lines.values()):
        program.record("rounded", values[0].producer, Reason("gated-line", "it has a switch"))
        for value in values:
            words, format = operands.within(value.block, key), FORMATS[dtypes[value]]
            users, place = list(value.users), Place.after(value)
            inputs = [value, words, program.constant(place, np.uint32(number))]
            bits = {"exponent": format.exponent_bits, "mantissa": format.mantissa_bits}
            (gated,) = call_kernel(program, place, round_in_range, inputs, **bits)
            program.replace(value, gated, users)
