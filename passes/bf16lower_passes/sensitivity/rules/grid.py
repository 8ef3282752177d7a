"""bf16 shifts the points of a `linspace` over 1,024 pixels by up to one pixel."""

import math

import numpy as np

from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import PLAIN, VIEWS, Role
from bf16lower_passes.ir.semantics import f32_table, has_fractions
from bf16lower_passes.ir.walks import origin, solve
from bf16lower_passes.sensitivity.rule import Facts, Need, Rule

_FEWEST_LEVELS = 8


def grids(facts: Facts) -> list[Node]:
    """The ops that compute evenly spaced fractions, as `linspace` does, and move them."""
    program, scalars = facts.program, facts.program.scalars
    makers = program.with_role(Role.IOTA, Role.CAST)
    whole = {n.output for n in makers if n.output.is_float and _source(n).role is Role.IOTA}
    fractional = {n.output for n in program.with_role(Role.CONSTANT) if _is_spaced(n, facts)}

    def is_grid(value: Value) -> bool:
        return value in whole or value in fractional

    def is_exact(node: Node) -> bool:
        numbers = [scalars.known.get(v, math.nan) for v in node.data if v in scalars.uniform]
        if node.name in ("multiply", "divide"):
            return all(abs(math.frexp(number)[0]) in (0, 0.5) for number in numbers)  # Powers of 2.
        return True

    def update(node: Node) -> list[Value]:
        if node.role not in PLAIN or node.is_carry or node.output in scalars.uniform:
            return []
        if not (node.is_invariant or all(is_grid(v) or v in scalars.uniform for v in node.data)):
            return []
        new = [value for value in node.outputs if value.is_float and not is_grid(value)]
        (whole if fractional.isdisjoint(node.data) and is_exact(node) else fractional).update(new)
        return new

    solve(program.in_order(), [user for v in whole | fractional for user in v.users], update)
    return sorted({value.producer for value in fractional}, key=lambda node: node.order)


def _source(node: Node) -> Node:
    return origin(node.output, VIEWS).producer


def _is_spaced(constant: Node, facts: Facts) -> bool:
    """Whether a table holds each of some evenly spaced fractions equally often."""
    table = f32_table(constant)
    # The first few elements settle it for weights, which can take gigabytes.
    if table is None or not _are_even(np.unique(table[:64])):
        return False
    levels, counts = np.unique(table, return_counts=True)
    if len(levels) < _FEWEST_LEVELS or np.ptp(counts) or not _are_even(levels):
        return False
    return has_fractions(np.ldexp(np.frexp(levels)[0], facts.format.mantissa_bits + 1))


def _are_even(levels: np.ndarray) -> bool:
    if not np.isfinite(levels).all():
        return False
    gaps = np.diff(levels.astype(np.float64))
    return len(gaps) < 2 or bool(np.ptp(gaps) < 0.01 * gaps[0])


RULES = [
    Rule(
        "grid",
        "holds evenly spaced coordinates that {dtype} would shift",
        Need.EXACT_RESULTS,
        grids,
        through=lambda *_: False,
    ),
]
