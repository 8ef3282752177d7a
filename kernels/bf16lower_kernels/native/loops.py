"""Elementwise ops and the sums between them as one loop over rows, with any number of results.

A row is read once for each sum that needs an earlier one, and stays in the cache meanwhile. So a
norm or a softmax, or its gradient, stores nothing but its results.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax

from bf16lower_kernels.native import functions, packing
from bf16lower_kernels.native.formula import Operand, Result, Term, varies_along_rows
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
from bf16lower_kernels.native.plan import Buffer, Plan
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
    is_narrow: (
        bool  # Each vector of columns is then taken down the rows, with its sums in registers.
    )


class _Source(NamedTuple):
    """An operand. The commonest two ways for its rows to lie need no arithmetic of their own."""

    data: Any
    rows: tuple[Axis, ...] | Literal["dense", "repeated"]

    @classmethod
    def of(cls, buffer: Buffer, operand: Operand, columns: int) -> _Source:
        strides = [stride for _, stride in operand.rows]
        if strides in ([0], [columns]):
            return cls(buffer + operand.offset, "dense" if strides[0] else "repeated")
        return cls(buffer + operand.offset, tuple(Axis(*axis) for axis in operand.rows))

    def row(self, number: Value, start: Value) -> Any:
        if isinstance(self.rows, str):
            return self.data + start if self.rows == "dense" else self.data
        return self.data + offset_of(number, self.rows)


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
        _Source.of(buffer, each, columns) for buffer, each in zip(buffers, operands, strict=True)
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
    stretch = rows // math.lcm(*summed.values())
    at_once = max(ceil_div(_ELEMENTS_IN_A_TASK, columns), _FEWEST_SUMMED_ROWS * bool(summed))
    tasks = rows // stretch * ceil_div(stretch, at_once)
    written = [
        plan.scratch(f"sums {number}", "f32", tasks * columns) if number in summed else target
        for number, target in enumerate(targets)
    ]
    is_wide = columns % instructions.panel == 0 or columns > 4 * instructions.panel
    lanes = instructions.panel if is_wide else instructions.lanes
    is_narrow = columns <= 4 * lanes and not any(term.name in _ROW_REDUCTIONS for term in terms)
    formula = _Formula(
        terms, tuple(each.term for each in results), lanes, columns % lanes > 0, is_narrow
    )
    plan.loop(_some_rows, tasks, formula, sources, written, columns, stretch, at_once)
    for number, count in summed.items():
        plan_sums(plan, written[number], tasks // count, columns, targets[number], count)
    return plan.call()


def _some_rows(
    isa: InstructionSet,
    task: Value,
    formula: _Formula,
    sources: list[_Source],
    targets: list[Pointer],
    columns: Value,
    stretch: Value,
    at_once: Value,
) -> None:
    outer, inner = unravel(task, ceil_div(stretch, at_once))
    first, last = (outer * stretch + smaller(n * at_once, stretch) for n in (inner, inner + 1))
    emitter, results = (
        _Emitter(formula, sources, columns),
        list(zip(formula.results, targets, strict=True)),
    )
    sums = [(n, to + task * columns) for n, to in results if formula.terms[n].name == "column_sum"]
    others = [(n, to) for n, to in results if formula.terms[n].name != "column_sum"]
    if formula.is_narrow:
        emitter.down_columns(first, last, sums, others)
        return
    for _, line in sums:
        packing.fill(isa, line, columns, 0)
    for row in loop(first, last):
        emitter.along_row(row, sums, others)


_Results = list[tuple[int, Pointer]]
_Vector = tuple[Int, Value | None]  # As `vectors` gives it.


class _Emitter:
    """A result may be in an operand's place, so a vector's are all computed, then stored."""

    def __init__(self, formula: _Formula, sources: list[_Source], columns: Value) -> None:
        self._formula, self._terms, self._columns = formula, formula.terms, columns
        self._sources, self._rows = sources, [source.data for source in sources]
        self._varies = varies_along_rows(self._terms)
        self._passes: list[int] = []  # After how many each term can be known.
        self._is_repeated: list[bool] = []  # It is the same in every row.
        for term in self._terms:
            is_reduction = term.name in _ROW_REDUCTIONS
            self._passes.append(
                max((self._passes[n] for n in term.inputs), default=0) + is_reduction
            )
            is_read = term.name in ("array", "row") and sources[term.detail].rows != "repeated"
            self._is_repeated.append(not is_read and all(self._is_repeated[n] for n in term.inputs))

    def down_columns(self, first: Value, last: Value, sums: _Results, others: _Results) -> None:
        for at, count in self._vectors():
            repeated: dict[int, Value] = {}
            self._rows = [source.data for source in self._sources]
            for number in itertools.compress(itertools.count(), self._is_repeated):
                self._value(number, repeated, (at, count))
            totals = [Variable(constant(0.0, lanes=self._formula.lanes)) for _ in sums]
            for row in loop(first, last):
                start, known = self._move_to(row), dict(repeated)
                for (number, _), total in zip(sums, totals, strict=True):
                    total.value += self._vector(number, known, (at, count))
                values = [self._vector(number, known, (at, count)) for number, _ in others]
                for (_, target), value in zip(others, values, strict=True):
                    (target + start + at).store(value, count)
            for (_, line), total in zip(sums, totals, strict=True):
                (line + at).store(total.value, count)

    def along_row(self, row: Value, sums: _Results, others: _Results) -> None:
        start, scalars = self._move_to(row), dict[int, Value]()
        for done in range(max(self._passes) + 1):
            due = [
                n for n, passes in enumerate(self._passes) if passes == done and not self._varies[n]
            ]
            if reductions := [n for n in due if self._terms[n].name in _ROW_REDUCTIONS]:
                self._reduce(reductions, scalars)
            for number in due:
                self._value(number, scalars, (0, None))
        lines = [(number, target + start) for number, target in others if self._varies[number]]
        for number, target in (each for each in others if not self._varies[each[0]]):
            target[row] = scalars[number]
        for at, count in self._vectors() if lines or sums else ():
            known = dict(scalars)
            for number, line in sums:
                terms = self._vector(number, known, (at, count))
                (line + at).store((line + at).load(terms.lanes, count) + terms, count)
            values = [self._vector(number, known, (at, count)) for number, _ in lines]
            for (_, line), value in zip(lines, values, strict=True):
                (line + at).store(value, count)

    def _move_to(self, row: Value) -> Value:
        start = row * self._columns
        self._rows = [source.row(row, start) for source in self._sources]
        return start

    def _reduce(self, reductions: list[int], scalars: dict[int, Value]) -> None:
        lanes, hows = (
            self._formula.lanes,
            [_ROW_REDUCTIONS[self._terms[n].name] for n in reductions],
        )
        totals = [Variable(constant(neutral, lanes=lanes)) for _, neutral in hows]
        for at, count in self._vectors():
            known = dict(scalars)
            for number, (combine, neutral), total in zip(reductions, hows, totals, strict=True):
                x = self._vector(self._terms[number].inputs[0], known, (at, count))
                x = x if count is None else where(first_lanes(lanes, count), x, neutral)
                total.value = combine(x, total.value)
        for number, (combine, _), total in zip(reductions, hows, totals, strict=True):
            scalars[number] = total.value.reduced(combine)

    def _vectors(self) -> Iterator[_Vector]:
        lanes = self._formula.lanes
        if self._formula.has_rest:
            return vectors(self._columns, lanes)
        return ((at, None) for at in loop(0, self._columns, lanes))

    def _vector(self, number: int, known: dict[int, Value], place: _Vector) -> Value:
        return self._value(number, known, place).repeated(self._formula.lanes)

    def _value(self, number: int, known: dict[int, Value], place: _Vector) -> Value:
        if number not in known:
            inputs = [self._value(each, known, place) for each in self._terms[number].inputs]
            known[number] = self._computed(self._terms[number], inputs, *place)
        return known[number]

    def _computed(self, term: Term, inputs: list[Value], at: Int, count: Value | None) -> Value:
        lanes = self._formula.lanes
        match term.name:
            case "array":
                return (self._rows[term.detail] + at).load(lanes, count)
            case "row":
                return self._rows[term.detail].load()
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
