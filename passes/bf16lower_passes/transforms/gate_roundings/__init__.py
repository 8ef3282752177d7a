"""Put each rounding of the pipeline behind a run-time switch, so that `tune` compiles only once.

A gate is named like "matmul#3:result": an op's identifier, and which of its values is rounded. The
words of the key after its second are the switches.
"""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import SENT_NARROW, STORED_RESULT, STORED_STACK, Decision
from bf16lower_passes.declarations import Autocast, Collectives, Pass, Pipeline
from bf16lower_passes.formats import BF16, COMPUTE_FORMATS, Format
from bf16lower_passes.ir.nodes import Node, Place, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.policy import Compute
from bf16lower_passes.rewrites.kernel_calls import call_kernel
from bf16lower_passes.rewrites.region_operands import RegionOperands


@dataclass(frozen=True)
class GateRoundings(Pass):
    """Round the values that `gates` names only where their switches are on."""

    stem = "gate_roundings"

    gates: tuple[str, ...]
    compute: Compute


def gate_for(decision: Decision) -> str | None:
    """The gate that stands for a decision, if the decision rounds a value that `keep` can name."""
    kinds = {"narrowed": "operands", STORED_RESULT: "result", STORED_STACK: "update"}
    kinds[SENT_NARROW] = "wire" if _is_sum(decision) else "moved"
    is_ours = decision.id and "." not in decision.id  # Or else a nested decorator's.
    return f"{decision.id}:{kinds[decision.code]}" if is_ours and decision.code in kinds else None


def _is_sum(decision: Decision) -> bool:
    return decision.op.startswith(("all_reduce", "reduce_scatter"))


def with_gates(pipeline: Pipeline, gates: tuple[str, ...]) -> list[Pass]:
    """The gates, and then the pipeline, which leaves the gated ops in f32."""
    keep = (*pipeline.keep, *dict.fromkeys(gate.rpartition(":")[0] for gate in gates))
    stages = [
        dataclasses.replace(stage, keep=keep)
        if isinstance(stage, Autocast | Collectives)
        else stage
        for stage in pipeline.stages()
    ]
    return [GateRoundings(gates, pipeline.compute), *stages]


def run(program: Program, options: GateRoundings) -> None:
    named: dict[str, list[Node]] = defaultdict(list)
    for node, identifier in program.ids.items():
        named[identifier].append(node)
    switches = _Switches(program)
    for number, gate in enumerate(options.gates):
        identifier, _, kind = gate.rpartition(":")
        format = COMPUTE_FORMATS[options.compute] if kind == "operands" else BF16
        for node in named[identifier]:
            for index in _rounded_inputs(node, kind):
                gated = switches.round(Place.before(node), node.inputs[index], number, format)
                program.set_input(node, index, gated)
            for result in node.outputs if kind in ("result", "wire") else ():
                users = list(result.users)
                gated = switches.round(Place.after(result), result, number, format)
                if gated is not result:
                    program.replace(result, gated, users)


def _rounded_inputs(node: Node, kind: str) -> list[int]:
    if kind == "update":
        return [1]
    # A sharded matmul sends its partial sums, which exist only once it is partitioned.
    if kind == "result" or (kind == "wire" and node.role is Role.CONTRACTION):
        return []
    return [index for index, value in enumerate(node.inputs) if value.shape]


class _Switches:
    def __init__(self, program: Program) -> None:
        self._program, self._operands = program, RegionOperands(program)
        self._words = program.entries[0].body.arguments[-1]

    def round(self, place: Place, value: Value, number: int, format: Format) -> Value:
        from bf16lower_kernels.rounding import round_if

        if value.dtype != "f32":
            return value
        (gated,) = call_kernel(
            self._program,
            place,
            round_if,
            [value, self._operands.within(place.block, self._words)],
            word=2 + number,
            exponent=format.exponent_bits,
            mantissa=format.mantissa_bits,
            limit=format.largest,
        )
        return gated
