"""Elementwise ops and the sums between them as one loop over rows, with any number of results.

A row is read once for each sum that needs an earlier one, and stays in the cache meanwhile. So a
norm or a softmax, or its gradient, stores nothing but its results.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import jax

from bf16lower_kernels.native import functions, packing
from bf16lower_kernels.native.formula import Operand, Result, Term
from bf16lower_kernels.native.instructions import InstructionSet
from bf16lower_kernels.native.language import (
    F32,
    I1,
    I32,
    Int,
    Pointer,
    Value,
    Variable,
    bf16_bits,
    ceil_div,
    constant,
    first_lanes,
    from_bf16_bits,
    intrinsic,
    lane_numbers,
    loop,
    smaller,
    unravel,
    vectors,
    where,
)
from bf16lower_kernels.native.operands import Axis, offset_of
from bf16lower_kernels.native.plan import Plan
from bf16lower_kernels.native.tasks import plan_sums

_ELEMENTS_IN_A_TASK = 2**15
_FEWEST_SUMMED_ROWS = 32  # In a task, which has a row of partial sums to itself.
_WORK_OF_AN_ELEMENT = 16


def _maximum(one: Value, other: Value) -> Value:
    return where((one > other) | one.differs(one), one, other)


_OPS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negate": operator.neg,
    "abs": abs,
    "maximum": _maximum,
    "minimum": lambda one, other: where((one < other) | one.differs(one), one, other),
    "sqrt": functools.partial(intrinsic, "sqrt"),
    "rsqrt": lambda x: 1 / intrinsic("sqrt", x),
    "exponential": functions.exp,
    "tanh": functions.tanh,
    "logistic": lambda x: 1 / (1 + functions.exp(-x)),
    "is_finite": lambda x: abs(x) < math.inf,
    "chlo.square": lambda x: x * x,
    "chlo.erf": functions.erf,
    "chlo.erfc": functions.erfc,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "select": where,
    "convert": lambda x: x.to(F32),
    "EQ": Value.equals,
    "NE": Value.differs,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
}
_ROW_REDUCTIONS = {"row_sum": (operator.add, 0.0), "row_maximum": (_maximum, -math.inf)}


@dataclass(frozen=True)
class _Formula:
    """All that a loop's machine code depends on."""

    terms: tuple[Term, ...]
    results: tuple[int, ...]
    lanes: int
    has_rest: bool  # A row is not a whole number of vectors.


def fused_loop(
    *arrays: jax.Array,
    terms: tuple[Term, ...],
    operands: tuple[Operand, ...],
    results: tuple[Result, ...],
    rows: int,
    columns: int,
    instructions: InstructionSet,
) -> list[jax.Array]:
    plan = Plan("loop", instructions, rows * columns * _WORK_OF_AN_ELEMENT)
    buffers = list(map(plan.operand, arrays))
    sources = [
        (buffer + each.offset, tuple(Axis(*axis) for axis in each.rows))
        for buffer, each in zip(buffers, operands, strict=True)
    ]
    targets = [
        plan.result(
            terms[each.term].dtype,
            each.shape,
            None if each.in_place_of is None else buffers[each.in_place_of],
        )
        for each in results
    ]
    # For each result that sums columns: how many rows it has. No task has terms of two of those.
    summed = {
        number: math.prod(each.shape) // columns
        for number, each in enumerate(results)
        if terms[each.term].name == "column_sum"
    }
    stretch = rows // max(summed.values(), default=1)
    at_once = max(ceil_div(_ELEMENTS_IN_A_TASK, columns), _FEWEST_SUMMED_ROWS * bool(summed))
    tasks = rows // stretch * ceil_div(stretch, at_once)
    written = [
        plan.scratch(f"sums {number}", "f32", tasks * columns) if number in summed else target
        for number, target in enumerate(targets)
    ]
    is_wide = columns % instructions.panel == 0 or columns > 4 * instructions.panel
    lanes = instructions.panel if is_wide else instructions.lanes
    formula = _Formula(terms, tuple(each.term for each in results), lanes, columns % lanes > 0)
    plan.loop(_some_rows, tasks, formula, sources, written, columns, stretch, at_once)
    for number, count in summed.items():
        plan_sums(plan, written[number], tasks // count, columns, targets[number], count)
    return plan.call()


def _some_rows(
    isa: InstructionSet,
    task: Value,
    formula: _Formula,
    sources: list[tuple[Pointer, tuple[Axis, ...]]],
    targets: list[Pointer],
    columns: Value,
    stretch: Value,
    at_once: Value,
) -> None:
    outer, inner = unravel(task, ceil_div(stretch, at_once))
    first, last = (outer * stretch + smaller(n * at_once, stretch) for n in (inner, inner + 1))
    is_summed = [formula.terms[number].name == "column_sum" for number in formula.results]
    for target in (target for target, is_so in zip(targets, is_summed, strict=True) if is_so):
        packing.fill(isa, target + task * columns, columns, 0)
    for number in loop(first, last):
        row = _Row(formula, [data + offset_of(number, axes) for data, axes in sources], columns)
        row.reduce()
        lines = []
        for term, target, is_sum in zip(formula.results, targets, is_summed, strict=True):
            if row.varies[term]:
                lines.append((term, target + (task if is_sum else number) * columns))
            else:
                target[number] = row.scalars[term]
        row.store(lines)


class _Row:
    """Emits the passes over one row.

    Attributes:
        scalars: the terms that are one number for the row, as far as they are known yet.
    """

    def __init__(self, formula: _Formula, sources: list[Pointer], columns: Value) -> None:
        self._formula, self._terms, self._sources = formula, formula.terms, sources
        self._columns = columns
        self.varies: list[bool] = []
        self._passes: list[int] = []  # After how many each term can be known.
        self.scalars: dict[int, Value] = {}
        for term in self._terms:
            is_reduction = term.name in _ROW_REDUCTIONS
            varies = term.name in ("array", "column", "column_sum") or any(
                self.varies[n] for n in term.inputs
            )
            self.varies.append(varies and not is_reduction)
            self._passes.append(
                max((self._passes[n] for n in term.inputs), default=0) + is_reduction
            )

    def reduce(self) -> None:
        for done in range(max(self._passes) + 1):
            due = [
                n for n, passes in enumerate(self._passes) if passes == done and not self.varies[n]
            ]
            if reductions := [n for n in due if self._terms[n].name in _ROW_REDUCTIONS]:
                self._take(reductions)
            for number in due:
                self._value(number, self.scalars, 0, None)

    def _take(self, reductions: list[int]) -> None:
        lanes, hows = (
            self._formula.lanes,
            [_ROW_REDUCTIONS[self._terms[n].name] for n in reductions],
        )
        totals = [Variable(constant(neutral, lanes=lanes)) for _, neutral in hows]
        for at, count in self._vectors():
            known = dict(self.scalars)
            for number, (combine, neutral), total in zip(reductions, hows, totals, strict=True):
                x = self._vector(self._terms[number].inputs[0], known, at, count)
                x = x if count is None else where(first_lanes(lanes, count), x, neutral)
                total.value = combine(x, total.value)
        for number, (combine, _), total in zip(reductions, hows, totals, strict=True):
            self.scalars[number] = total.value.reduced(combine)

    def store(self, lines: Sequence[tuple[int, Pointer]]) -> None:
        """A result may be in an operand's place, so all are computed before any is stored."""
        for at, count in self._vectors() if lines else ():
            known = dict(self.scalars)
            values = [self._vector(term, known, at, count) for term, _ in lines]
            for (term, line), value in zip(lines, values, strict=True):
                if self._terms[term].name == "column_sum":
                    value += (line + at).load(value.lanes, count)
                (line + at).store(value, count)

    def _vectors(self) -> Iterator[tuple[Int, Value | None]]:
        lanes = self._formula.lanes
        if self._formula.has_rest:
            return vectors(self._columns, lanes)
        return ((at, None) for at in loop(0, self._columns, lanes))

    def _vector(self, number: int, known: dict[int, Value], at: Int, count: Value | None) -> Value:
        return self._value(number, known, at, count).repeated(self._formula.lanes)

    def _value(self, number: int, known: dict[int, Value], at: Int, count: Value | None) -> Value:
        if number not in known:
            term = self._terms[number]
            inputs = [self._value(each, known, at, count) for each in term.inputs]
            known[number] = self._computed(term, inputs, at, count)
        return known[number]

    def _computed(self, term: Term, inputs: list[Value], at: Int, count: Value | None) -> Value:
        lanes = self._formula.lanes
        match term.name:
            case "array":
                return (self._sources[term.detail] + at).load(lanes, count)
            case "row":
                return self._sources[term.detail].load()
            case "column":
                return lane_numbers(lanes) + at.to(I32)  # type: ignore[no-any-return]
            case "literal":
                whole = constant(term.detail, I1 if term.dtype == "i1" else I32)
                return whole.bits_as(F32) if term.dtype in ("f32", "bf16") else whole
            case "column_sum":
                return inputs[0]
        widest = max(each.lanes for each in inputs)
        result = _OPS[term.name](*(each.repeated(widest) for each in inputs))
        rounds = term.dtype == "bf16" and term.name not in (
            "select",
            "negate",
            "abs",
            "maximum",
            "minimum",
        )
        return from_bf16_bits(bf16_bits(result)) if rounds else result
