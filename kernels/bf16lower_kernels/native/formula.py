"""What a fused loop computes, as plain values. This module imports neither JAX nor LLVM."""

from collections.abc import Iterable
from typing import NamedTuple

# The ops on f32 or bf16, by their names in StableHLO. `loops.py` has what each computes.
_FLOAT_OPS = """add subtract multiply divide negate abs maximum minimum sqrt rsqrt exponential tanh
    logistic is_finite chlo.square chlo.erf chlo.erfc"""
FLOAT_OPS = frozenset(_FLOAT_OPS.split())
BOOLEAN_OPS = frozenset({"and", "or", "not"})
DTYPES = frozenset({"f32", "bf16", "i1", "i32"})


class Term(NamedTuple):
    """One value, for each row and perhaps for each column.

    Beside those ops, `name` is "select", "convert", a comparison such as "LT", or one of these:
    - "array" or "row": operand number `detail`, which only in the first case varies along a row;
    - "literal", whose f32 bits or integer `detail` is; and "column", which is the column's number;
    - "row_sum" and "row_maximum"; and "column_sum", which can only be a result.
    """

    name: str
    dtype: str
    inputs: tuple[int, ...] = ()  # Earlier terms.
    detail: int = 0


class Operand(NamedTuple):
    """Where an operand's rows lie in its array."""

    offset: int
    rows: tuple[tuple[int, int], ...]  # The size and the stride of each axis.


class Result(NamedTuple):
    term: int
    shape: tuple[int, ...]
    in_place_of: int | None = None  # An operand whose memory it takes.


def varies_along_rows(terms: Iterable[Term]) -> list[bool]:
    """For each term. The others are one number for a row."""
    varies: list[bool] = []
    for term in terms:
        is_wide = term.name in ("array", "column", "column_sum") or any(
            varies[n] for n in term.inputs
        )
        varies.append(is_wide and term.name not in ("row_sum", "row_maximum"))
    return varies
