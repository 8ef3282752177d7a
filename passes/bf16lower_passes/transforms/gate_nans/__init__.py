"""Let only the ops that a run-time range selects make a NaN or an infinity.

The shortest range from 0 that spoils a result ends at the first op to blame. The ops are numbered
in the order of this pass's decisions, and the third and fourth words of the key are the range.
"""

from dataclasses import dataclass

import numpy as np

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.declarations import Pass
from bf16lower_passes.formats import FORMATS
from bf16lower_passes.ir.nodes import Node, Place
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.rewrites.kernel_calls import call_kernel
from bf16lower_passes.rewrites.noise import entry_of
from bf16lower_passes.rewrites.region_operands import RegionOperands

_HAS_A_DOMAIN = (Role.FUNCTION, Role.EXPONENTIAL, Role.FACTORIZATION)
_BOUNDED = frozenset({"abs", "sign", "tanh", "logistic", "chlo.erf"})


@dataclass(frozen=True)
class GateNans(Pass):
    """Replace the NaNs and infinities that an op makes, unless its switch is on."""

    stem = "gate_nans"


def run(program: Program, options: GateNans) -> None:
    from bf16lower_kernels.probes import heal_outside_range

    makers = [n for n in program.in_order() if _may_make_one(n) and entry_of(program, n.block)]
    key, operands = program.entries[0].body.arguments[-1], RegionOperands(program)
    for number, node in enumerate(makers):
        op = node.name.rpartition(".")[2] if node.name != "custom_call" else "factorization"
        program.record("rewritten", node, Reason("gated-op", "it has a switch"), op=op)
        words, sources = operands.within(node.block, key), node.data
        for value in [each for each in node.outputs if each.is_float]:
            users, place = list(value.users), Place.after(value)
            inputs = [value, words, program.constant(place, np.uint32(number)), *sources]
            (healed,) = call_kernel(program, place, heal_outside_range, inputs)
            program.replace(value, healed, users)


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
