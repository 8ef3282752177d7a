"""Positions and indices are wrong outright if they are off by one."""

import math
from collections.abc import Iterator

import numpy as np

from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import (
    STEPWISE,
    SUMS_OF_TWO,
    VIEWS,
    Role,
)
from bf16lower_passes.ir.semantics import f32_table, has_fractions
from bf16lower_passes.ir.walks import (
    downstream,
    origin,
    other_input,
    results_of,
    walk,
)
from bf16lower_passes.sensitivity.rule import Facts, Need, Rule

_SMALL_INTEGERS = frozenset({"i1", "i2", "i4", "i8", "ui2", "ui4", "ui8"})


def large_positions(facts: Facts) -> list[Node]:
    program, limit = facts.program, facts.format.largest_exact_integer
    uniform = program.scalars.uniform
    makers = program.with_role(Role.IOTA, Role.CONSTANT, Role.CAST)
    bounds = {
        n: _largest_position(n) for n in makers if n.output.is_float and n.output not in uniform
    }
    for iota in program.with_role(Role.IOTA):
        bounds.update(_shifts_of(iota, facts))
    return [node for node, bound in bounds.items() if bound > limit and node.output not in uniform]


def casts_to_integers(facts: Facts) -> list[Node]:
    casts = facts.program.with_role(Role.CAST)
    return [n for n in casts if _is_integer(n.output) and n.output.dtype not in _SMALL_INTEGERS]


def stepwise_ops(facts: Facts) -> list[Node]:
    steps = (node for node in facts.program.with_role(Role.ARITHMETIC) if node.name in STEPWISE)
    return [node for node in steps if not _is_quantized(node.output, facts)]


def _is_quantized(value: Value, facts: Facts) -> bool:
    """Whether it only becomes pixels or the like, for which being off by one is ordinary."""
    scales = facts.arithmetic.only_scales
    uses = [(user, v) for v in downstream([value], scales) for user in v.users]
    ends = [user for user, v in uses if not (scales(user, v) and user.output.is_float)]
    return all(n.role is Role.CAST and n.output.dtype in _SMALL_INTEGERS for n in ends)


def _largest_position(node: Node) -> float:
    """A bound on the whole numbers that `node` makes, or 0 if it makes none."""
    if node.role is Role.IOTA:
        return _iota_end(node)
    if node.role is Role.CONSTANT:
        table = f32_table(node)
        largest = 0 if table is None or has_fractions(table) else float(np.max(np.abs(table)))
        return largest if largest <= 2**24 else 0  # Larger floats are all whole.
    return _largest_integer(node.inputs[0]) if _is_integer(node.inputs[0]) else 0


def _shifts_of(iota: Node, facts: Facts) -> Iterator[tuple[Node, float]]:
    """The ops that add a scalar to an iota, each with a bound on what it gives."""
    scalars = facts.program.scalars

    def views(value: Value) -> list[Value]:
        return results_of(
            user
            for user in value.users
            if user.role in VIEWS or user.is_invariant or facts.arithmetic.is_negation(user)
        )

    for view in walk(iota.outputs, views):
        for user in view.users if view.is_float else ():
            if user.name in SUMS_OF_TWO and (offset := other_input(user, view)) in scalars.uniform:
                yield user, _iota_end(iota) + abs(scalars.known.get(offset, math.inf))


def _is_integer(value: Value) -> bool:
    return value.dtype.startswith(("i", "ui"))


def _iota_end(iota: Node) -> float:
    size = iota.output.shape[iota.attribute("iota_dimension").value]
    return size - 1 if size >= 0 else math.inf


def _largest_integer(integer: Value) -> float:
    while integer.dtype not in _SMALL_INTEGERS:
        node = origin(integer, (Role.LAYOUT, Role.EXTRACT)).producer
        if node.role is Role.IOTA:
            return _iota_end(node)
        if node.role is not Role.CAST or not _is_integer(node.inputs[0]):
            return math.inf
        integer = node.inputs[0]
    return 255


RULES = [
    Rule(
        "positions",
        "holds positions or integers that {dtype} cannot tell apart",
        Need.EXACT_RESULTS,
        large_positions,
    ),
    Rule("integer", "becomes an integer", Need.EXACT_INPUTS, casts_to_integers),
    Rule("stepwise", "goes on to floor, round or a remainder", Need.WIDE_INPUTS, stepwise_ops),
]
