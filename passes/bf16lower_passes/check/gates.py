"""Run-time switches on a program's ops, so that a search for an error's cause compiles once."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.check.reference import widen_all
from bf16lower_passes.decisions import SENT_NARROW, STORED_RESULT, STORED_STACK, Decision, Reason
from bf16lower_passes.declarations import Autocast, Collectives, Pass, Pipeline
from bf16lower_passes.formats import BF16, COMPUTE_FORMATS, FORMATS, Format
from bf16lower_passes.ir import contraction, locations
from bf16lower_passes.ir.nodes import Block, Node, Place, Value
from bf16lower_passes.ir.op_table import MOVEMENT, Role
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
        switches = _Switches(program)
        for number, gate in enumerate(self.gates):
            identifier, _, kind = gate.rpartition(":")
            format = COMPUTE_FORMATS[self.compute] if kind == "operands" else BF16
            for node in named[identifier]:
                for index in _rounded_inputs(node, kind):
                    gated = switches.round(Place.before(node), node.inputs[index], number, format)
                    program.set_input(node, index, gated)
                for result in node.outputs if kind in ("result", "wire") else ():
                    users = list(result.users)
                    gated = switches.round(Place.after(result), result, number, format)
                    if gated is not result:
                        program.replace(result, gated, users)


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


def _rounded_inputs(node: Node, kind: str) -> list[int]:
    if kind == "update":
        return [1]
    # A sharded matmul sends its partial sums, which exist only once it is partitioned.
    if kind == "result" or (kind == "wire" and node.role is Role.CONTRACTION):
        return []
    return [index for index, value in enumerate(node.inputs) if value.shape]


class _Switches:
    """Hands the key, whose further words are the switches, to kernels in any region."""

    def __init__(self, program: Program) -> None:
        self._program, self._operands = program, RegionOperands(program)
        self._key = program.entries[0].body.arguments[-1]

    def words(self, block: Block) -> Value:
        return self._operands.within(block, self._key)

    def round(self, place: Place, value: Value, number: int, format: Format) -> Value:
        from bf16lower_kernels.rounding import round_if

        if value.dtype != "f32":
            return value
        inputs = [value, self.words(place.block)]
        bits = {"exponent": format.exponent_bits, "mantissa": format.mantissa_bits}
        static = {"word": 2 + number, "limit": format.largest, **bits}
        return call_kernel(self._program, place, round_if, inputs, **static)[0]

    def select(
        self, value: Value, number: int, kernel: Callable[..., Any], *further: Value, **static: int
    ) -> None:
        """Put `value` through a kernel that tests whether `number` is in the selected range."""
        program, words = self._program, self.words(value.block)
        users, place = list(value.users), Place.after(value)
        inputs = [value, words, program.constant(place, np.uint32(number)), *further]
        program.replace(value, call_kernel(program, place, kernel, inputs, **static)[0], users)


# Round 16-bit values only on the source lines that a run-time range selects.
#
# That finds the line which holds most of the error with one compile. The lines are numbered in the
# order of this pass's decisions, and the third and fourth words of the key are the range.

_EXACT = MOVEMENT | {Role.SELECT, Role.EXTREME, Role.ARGUMENT, Role.BUFFER}


@dataclass(frozen=True)
class GateLines(Pass):
    """Compute all in f32, and put each rounding that was 16-bit behind its line's switch."""

    stem = "gate_lines"

    def run(self, program: Program) -> None:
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
        switches = _Switches(program)
        for number, values in enumerate(lines.values()):
            program.record("rounded", values[0].producer, Reason("gated-line", "it has a switch"))
            for value in values:
                format = FORMATS[dtypes[value]]
                bits = {"exponent": format.exponent_bits, "mantissa": format.mantissa_bits}
                switches.select(value, number, round_in_range, **bits)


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
        from bf16lower_kernels.probes import heal_outside_range

        makers = [n for n in program.in_order() if _may_make_one(n) and entry_of(program, n.block)]
        switches = _Switches(program)
        for number, node in enumerate(makers):
            op = node.name.rpartition(".")[2] if node.name != "custom_call" else "factorization"
            program.record("rewritten", node, Reason("gated-op", "it has a switch"), op=op)
            for value in [each for each in node.outputs if each.is_float]:
                switches.select(value, number, heal_outside_range, *node.data)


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
