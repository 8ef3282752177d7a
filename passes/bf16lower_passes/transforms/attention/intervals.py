"""Interval arithmetic on StableHLO's ops, for every tile of a grid at once.

Bounds are float64 arrays that broadcast to the grid. NaN bounds mean that a value may be NaN.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.reductions import is_plain_sum
from bf16lower_passes.ir.semantics import NUMPY_DTYPES, UFUNCS, comparison_direction

_FLOATS = {name: NUMPY_DTYPES[name] for name in ("bf16", "f16", "f32", "f64")}
_SLACK = 1 + 2**-7  # For sums in any order, and for functions that XLA approximates.


class Interval(NamedTuple):
    """The least and the greatest element of each tile."""

    low: Any
    high: Any

    def is_zero(self) -> Any:
        return (self.low == 0) & (self.high == 0)

    def has_zero(self) -> Any:
        return ~((self.low > 0) | (self.high < 0))

    def is_finite(self) -> Any:
        return np.isfinite(self.low) & np.isfinite(self.high)


def between(low: Any, high: Any) -> Interval:
    return Interval(np.asarray(low, np.float64), np.asarray(high, np.float64))


def anything(dtype: str) -> Interval:
    if dtype == "i1":
        return between(0, 1)
    if dtype.lstrip("ui").isdigit():
        count = 2.0 ** int(dtype.lstrip("ui"))
        return between(0, count - 1) if dtype[0] == "u" else between(-count / 2, count / 2 - 1)
    return between(np.nan, np.nan)


def evaluate(node: Node, dtype: str, inputs: Sequence[Interval]) -> Interval:
    """Bounds on the result of `node`, which has `dtype`."""
    if node.role in (Role.LAYOUT, Role.LINK) or node.name == "slice":
        return inputs[0]
    rule = _RULES.get(node.name)
    return in_format(rule(node, *inputs), dtype) if rule else anything(dtype)


def in_format(exact: Interval, dtype: str) -> Interval:
    """XLA may round a float or keep its excess precision. An integer that overflows wraps."""
    if dtype in _FLOATS:
        rounded = (np.asarray(each).astype(_FLOATS[dtype]).astype(np.float64) for each in exact)
        return _hull(*exact, *rounded)
    limits = anything(dtype)
    fits = (exact.low >= max(limits.low, -(2.0**52))) & (exact.high <= min(limits.high, 2.0**52))
    return _where(fits, exact, limits)


def _hull(*bounds: Any) -> Interval:
    return between(functools.reduce(np.minimum, bounds), functools.reduce(np.maximum, bounds))


def _where(condition: Any, one: Interval, other: Interval) -> Interval:
    return between(*(np.where(condition, a, b) for a, b in zip(one, other, strict=True)))


def _corners(function: Callable[[Any, Any], Any], a: Interval, b: Interval) -> Interval:
    return _hull(*(function(x, y) for x in a for y in b))


def _truth(surely: Any, surely_not: Any) -> Interval:
    return between(surely, ~surely_not)


def _monotonic(node: Node, a: Interval, b: Interval) -> Interval:
    return _corners(UFUNCS[node.name], a, b)


def _multiply(_: Node, a: Interval, b: Interval) -> Interval:
    may_be_nan = (a.has_zero() & ~b.is_finite()) | (b.has_zero() & ~a.is_finite())
    return _where(may_be_nan, anything("f32"), _corners(np.multiply, a, b))


def _divide(node: Node, a: Interval, b: Interval) -> Interval:
    quotient = _corners(np.divide, a, b)
    if not node.output.is_float:
        quotient = between(*map(np.trunc, quotient))
    return _where(b.has_zero(), anything("f32"), quotient)


def _total(terms: Interval, count: int) -> Interval:
    return _hull(0.0, terms.low * count * _SLACK, terms.high * count * _SLACK)


def _dot(node: Node, a: Interval, b: Interval) -> Interval:
    return _total(_multiply(node, a, b), contraction.extent(node).k)


def _reduce(node: Node, terms: Interval, *others: Interval) -> Interval:
    if node.role is Role.EXTREME:
        return _hull(*terms, *others[0])
    if not is_plain_sum(node):
        return anything("f32")
    return _total(terms, node.inputs[0].size // max(node.output.size, 1))


def _exponential(node: Node, a: Interval) -> Interval:
    vanishes = a.high < (-750 if node.output.dtype == "f64" else -110)
    high = np.where(vanishes, 0, np.maximum(np.exp(a.high) * _SLACK, 2.0**-120))
    return _hull(np.where(np.isnan(a.low), np.nan, 0), high)


def _power(node: Node, base: Interval, exponent: Interval) -> Interval:
    low, high = _corners(np.power, base, exponent)
    is_known = (base.low > 0) & exponent.is_finite() & node.output.is_float
    return _where(is_known, between(low / _SLACK, high * _SLACK), anything("f32"))


def _bounded(low: float, high: float) -> Callable[[Node, Interval], Interval]:
    return lambda _, a: _where(np.isnan(a.low), a, between(low * _SLACK, high * _SLACK))


def _log(_: Node, a: Interval) -> Interval:
    exact = _hull(np.log(a.low), np.log(a.high))
    return between(exact.low - 1, exact.high + 1)


def _reduce_precision(node: Node, a: Interval) -> Interval:
    if node.attribute("exponent_bits").value < 8 or node.output.dtype == "f64":
        return anything("f32")
    step = 2.0 ** -node.attribute("mantissa_bits").value
    return _corners(np.multiply, a, between(1 - step, 1 + step))


def _compare(node: Node, a: Interval, b: Interval) -> Interval:
    direction = comparison_direction(node)
    if "TOTALORDER" in str(node.attribute("compare_type")):
        return anything("i1")
    if direction in ("GT", "GE"):
        a, b = b, a
    if direction in ("LT", "GT"):
        return _truth(a.high < b.low, a.low >= b.high)
    if direction in ("LE", "GE"):
        return _truth(a.high <= b.low, a.low > b.high)
    same, apart = (a.low == b.high) & (a.high == b.low), (a.high < b.low) | (b.high < a.low)
    return _truth(same, apart) if direction == "EQ" else _truth(apart, same)


def _select(_: Node, condition: Interval, a: Interval, b: Interval) -> Interval:
    return _where(condition.low == 1, a, _where(condition.high == 0, b, _hull(*a, *b)))


def _convert(node: Node, a: Interval) -> Interval:
    if node.output.dtype == "i1":
        return _truth(~a.has_zero(), a.is_zero())
    return a if node.output.is_float else between(*map(np.trunc, a))


def _logical(rule: Callable[..., Interval]) -> Callable[..., Interval]:
    return lambda node, *inputs: rule(*inputs) if node.output.dtype == "i1" else anything("f32")


def _remainder(node: Node, a: Interval, b: Interval) -> Interval:
    is_known = (a.low >= 0) & (b.low == b.high) & (b.low > 0) & (not node.output.is_float)
    wraps = a.low // b.low != a.high // b.low
    exact = _where(wraps, between(0, b.low - 1), between(a.low % b.low, a.high % b.low))
    return _where(is_known, exact, anything("f32"))


_RULES: dict[str, Callable[..., Interval]] = {
    **dict.fromkeys(("add", "subtract", "maximum", "minimum"), _monotonic),
    "multiply": _multiply,
    "divide": _divide,
    "remainder": _remainder,
    "chlo.square": lambda node, a: _multiply(node, a, a),
    "negate": lambda _, a: between(-a.high, -a.low),
    "abs": lambda _, a: _hull(np.where(a.has_zero(), 0, np.abs(a.low)), *map(np.abs, a)),
    "sign": lambda _, a: between(*map(np.sign, a)),
    "sqrt": lambda node, a: _power(node, a, between(0.5, 0.5)),
    "rsqrt": lambda node, a: _power(node, a, between(-0.5, -0.5)),
    "power": _power,
    "tanh": _bounded(-1, 1),
    "logistic": _bounded(0, 1),
    "exponential": _exponential,
    "log": _log,
    "is_finite": lambda _, a: between(a.is_finite(), 1),
    "reduce_precision": _reduce_precision,
    "compare": _compare,
    "select": _select,
    "convert": _convert,
    "and": _logical(lambda a, b: _corners(np.minimum, a, b)),
    "or": _logical(lambda a, b: _corners(np.maximum, a, b)),
    "not": _logical(lambda a: between(1 - a.high, 1 - a.low)),
    "dot": _dot,
    "dot_general": _dot,
    "reduce": _reduce,
}
