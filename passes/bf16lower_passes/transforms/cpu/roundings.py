"""Stochastic roundings that XLA's CPU backend compiles cheaply, and runs once."""

import math

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node, Place, is_edge
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.rewrites.kernel_calls import call_shared_kernel
from bf16lower_passes.transforms.cpu.backend import Backend

_MANY_ROUNDINGS, _FEWEST_ELEMENTS = 192, 2**14


def legalize_roundings(program: Program, backend: Backend) -> None:
    is_compact = _compact_roundings(program)
    for node in program.in_order():
        if _is_reread_state(node) and (is_compact or node.output.size >= _FEWEST_ELEMENTS):
            _store_once(program, node, backend)


def _compact_roundings(program: Program) -> bool:
    """Where there are many, make each one op: XLA's memory grows with the square of their ops."""
    symbols = [
        symbol
        for (kernel, ((shape, _), *_), *_), (symbol, _) in program.shared_kernels.items()
        # Past this size an index takes both words, and the bits would differ.
        if kernel.__name__ == "rounded_bits" and math.prod(shape) <= 2**32 and len(shape) <= 16
    ]
    calls = [node for node in program.in_order() if node.name == "func.call"]
    calls = [call for call in calls if call.attribute("callee") in symbols]
    if len(calls) < _MANY_ROUNDINGS:
        return False
    from bf16lower_kernels.rounding import rounded_bits_in_one_op

    for call in calls:
        (bits,) = call_shared_kernel(
            program, Place.before(call), rounded_bits_in_one_op, call.inputs
        )
        program.replace(call.output, bits)
        program.erase(call)
    return True


def _is_reread_state(node: Node) -> bool:
    """Whether `node` ends a stochastic rounding whose result a further update reads."""
    if node.name != "bitcast_convert" or node.output.dtype != "bf16":
        return False
    users = node.output.users
    source = node.inputs[0].producer  # The rounding kernel, or its last op where it is inlined.
    is_rounding = source.name == "func.call" or source.role is Role.CAST
    return is_rounding and len(users) > 1 and any(map(is_edge, users))


def _store_once(program: Program, node: Node, backend: Backend) -> None:
    """XLA would repeat the rounding in that update, and copy the old state for it to read."""
    state, users = node.output, list(node.output.users)
    program.replace(state, backend.state_once(program, Place.after(state), state), users)
