"""Run-time switches on a program's ops, so that a search for an error's cause compiles once."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import (
    INT16,
    SENT_NARROW,
    STORED_RESULT,
    STORED_STACK,
    Decision,
    Reason,
)
from bf16lower_passes.declarations import Autocast, Collectives, Pass, Pipeline
from bf16lower_passes.formats import BF16, COMPUTE_FORMATS, FORMATS, Format
from bf16lower_passes.ir.nodes import Block, Mark, Node, Place, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.policy import Compute
from bf16lower_passes.rewrites.kernel_calls import call_kernel
from bf16lower_passes.rewrites.noise import RegionOperands, entry_of

# Put each rounding of the pipeline behind a run-time switch, so that `tune` compiles only once.
#
# A gate is named like "matmul#3:result": an op's identifier, and which of its values is rounded.
# The words of the key after its second are the switches.


@dataclass(frozen=True)
class GateRoundings(Pass):
    """Round the values that `gates` names only where their switches are on."""

    stem = "gate_roundings"

    gates: tuple[str, ...]
    compute: Compute

    def run(self, program: Program) -> None:
        named: dict[str, list[Node]] = defaultdict(list)
        for node, identifier in program.ids.items():
            named[identifier].append(node)
        switches = Switches(program)
        for number, gate in enumerate(self.gates):
            identifier, _, kind = gate.rpartition(":")
            format = COMPUTE_FORMATS[self.compute] if kind == "operands" else BF16
            for node in named[identifier]:
                if kind == "int16":
                    switches.quantize(node, number)
                    continue
                for index in _rounded_inputs(node, kind):
                    gated = switches.round(Place.before(node), node.inputs[index], number, format)
                    program.set_input(node, index, gated)
                for result in node.outputs if kind in ("result", "wire") else ():
                    switches.round_result(result, number, format)


def gate_for(decision: Decision) -> str | None:
    """The gate that stands for a decision, if the decision rounds a value that `keep` can name."""
    kinds = {"narrowed": "operands", STORED_RESULT: "result", STORED_STACK: "update"}
    kinds[INT16] = "int16"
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


def _rounded_inputs(node: Node, kind: str) -> list[int]:
    if kind == "update":
        return [1]
    # A sharded matmul sends its partial sums, which exist only once it is partitioned.
    if kind == "result" or (kind == "wire" and node.role is Role.CONTRACTION):
        return []
    return [index for index, value in enumerate(node.inputs) if value.shape]


class Switches:
    """Hands the key, whose further words are the switches, to kernels in any region."""

    def __init__(self, program: Program) -> None:
        self._program, self._operands = program, RegionOperands(program)
        self._key = program.entries[0].body.arguments[-1]

    def words(self, block: Block) -> Value:
        return self._operands.within(block, self._key)

    def round(
        self, place: Place, value: Value, number: int, format: Format, saturates: bool = True
    ) -> Value:
        from bf16lower_kernels.rounding import round_if

        if value.dtype != "f32":
            return value
        # As an operand, the switch's number lets values of one shape share a traced kernel.
        inputs = [
            value,
            self.words(place.block),
            self._program.constant(place, np.uint32(2 + number)),
        ]
        bits = {"exponent": format.exponent_bits, "mantissa": format.mantissa_bits}
        static = {"limit": format.largest if saturates else math.inf, **bits}
        return call_kernel(self._program, place, round_if, inputs, **static)[0]

    def round_result(
        self, value: Value, number: int, format: Format, saturates: bool = True
    ) -> None:
        self.words(value.block)  # First: this may rebuild the op that makes `value`.
        self._program.interpose(value, lambda at: self.round(at, value, number, format, saturates))

    def quantize(self, node: Node, number: int) -> None:
        """Only the kernel itself has int16's errors, so the product is taken both ways."""
        from bf16lower_kernels.probes import choose_if

        program, words = self._program, self.words(node.block)

        def either(place: Place) -> Value:
            twin = program.clone(place, node, node.inputs, [node.output.handle.type])
            program.mark(twin, Mark.INT16)
            inputs = [
                twin.output,
                node.output,
                words,
                program.constant(place, np.uint32(2 + number)),
            ]
            return call_kernel(program, place, choose_if, inputs)[0]

        program.interpose(node.output, either)

    def heal(self, value: Value, number: int, sources: list[Value]) -> None:
        """Take out the NaNs that are made in `value`, unless `number` is in the selected range."""
        from bf16lower_kernels.probes import heal_outside_range

        program, words = self._program, self.words(value.block)

        def healed(place: Place) -> Value:
            inputs = [value, words, program.constant(place, np.uint32(number)), *sources]
            return call_kernel(program, place, heal_outside_range, inputs)[0]

        program.interpose(value, healed)


# Let only the ops that a run-time range selects make a NaN or an infinity.
#
# The shortest range from 0 that spoils a result ends at the first op to blame. The ops are numbered
# in the order of this pass's decisions, and the third and fourth words of the key are the range.

_HAS_A_DOMAIN = (Role.FUNCTION, Role.EXPONENTIAL, Role.FACTORIZATION)
_BOUNDED = frozenset({"abs", "sign", "tanh", "logistic", "chlo.erf"})


@dataclass(frozen=True)
class GateNans(Pass):
    """Replace the NaNs and infinities that an op makes, unless its switch is on."""

    stem = "gate_nans"

    def run(self, program: Program) -> None:
        makers = [n for n in program.in_order() if _may_make_one(n) and entry_of(program, n.block)]
        switches = Switches(program)
        for number, node in enumerate(makers):
            op = node.name.rpartition(".")[2] if node.name != "custom_call" else "factorization"
            program.record("rewritten", node, Reason("gated-op", "it has a switch"), op=op)
            for value in [each for each in node.outputs if each.is_float]:
                switches.heal(value, number, node.data)


def _may_make_one(node: Node) -> bool:
    if not node.data or not any(value.is_float for value in node.outputs):
        return False
    if node.role is Role.FACTORIZATION and node.name == "custom_call":
        return True
    # JAX turns a factorization's failure into NaN by a select, from a constant.
    may_overflow = _has_short_range(node.output.dtype) and node.role not in (Role.LINK, Role.LAYOUT)
    has_domain = node.role in _HAS_A_DOMAIN and node.name not in _BOUNDED
    return (
        has_domain or may_overflow or node.name in ("divide", "remainder") or _flags_failure(node)
    )


def _flags_failure(node: Node) -> bool:
    return node.role is Role.SELECT and node.inputs[1].producer.role is Role.FACTORIZATION


def _has_short_range(dtype: str) -> bool:
    return dtype in FORMATS and FORMATS[dtype].exponent_bits < 8
