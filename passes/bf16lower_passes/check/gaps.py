"""What the judge is shown of a result, and its differences from the right value."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from bf16lower_passes.check.result_kinds import ResultKind

# A huge element that is exactly right is a mask or a sentinel, and would hide the others' error.
_SMALLEST_MASK = 1e4


@dataclass(frozen=True)
class Digest:
    """An array of `shape`, or a sample of it. An axis that is cut keeps pairs of neighbours."""

    sample: np.ndarray
    shape: tuple[int, ...]
    non_finite: tuple[int, int] = 0, 0  # Of one that is cut: the NaNs and infinities in all of it.
    sketches: tuple[np.ndarray, ...] = ()  # Of all of its rows, and of its columns.

    @classmethod
    def whole(cls, array: Any) -> Digest:
        return cls(np.asarray(array), np.shape(array))


@dataclass(frozen=True)
class Expected:
    """One result's right value, which may have more bits than it, and how it is judged."""

    path: str
    value: Digest
    kind: ResultKind
    olds: tuple[np.ndarray, ...] = ()  # The same sample of each of `kind.arguments`.
    family: Hashable = None  # A result that is truly zero is measured against these siblings.
    is_stochastic: bool = False  # It is rounded to either neighbour.

    @classmethod
    def plain(cls, path: str, value: Digest, family: Hashable = None) -> Expected:
        """A result that is judged by its own error alone, whatever it is used for."""
        measure: Any = "distance" if is_inexact(value.sample.dtype) else "share"
        return cls(path, value, ResultKind(measure), family=family)


class Gaps:
    """One result beside its right value, as real numbers.

    Attributes:
        counts: where an element is finite in both, and is no mask. The others are zero in:
        exact: the right value,
        rounded_gap: and the result, less the right value in the result's own dtype.
    """

    def __init__(self, got: Digest, expected: Expected, share_that_may_flip: float) -> None:
        want, self._dtype = expected.value, got.sample.dtype
        self.got, self.expected, self.size = got, expected, math.prod(got.shape)
        self._flips = share_that_may_flip if expected.kind.may_flip else 0
        new, exact = _real(got.sample), _real(want.sample)
        is_rounded = want.sample.dtype != self._dtype and is_inexact(self._dtype)
        true = _real(want.sample.astype(self._dtype)) if is_rounded else exact
        if is_rounded and expected.is_stochastic:  # That rounding holds an overflow in range.
            true = np.where(np.isfinite(true) | ~np.isfinite(new), true, exact)
        gap = new - true
        self.counts = np.isfinite(gap)
        nans, infinities = np.subtract(got.non_finite, want.non_finite).clip(0).tolist()
        if not self.counts.all():
            nans = max(nans, count(np.isnan(new) & ~np.isnan(true)))
            infinities = max(infinities, count(np.isinf(new) & np.isfinite(true)))
        self.new_nans, self.new_infinities = nans, infinities
        if not squares(true) < _SMALLEST_MASK**2:
            self.counts &= (gap != 0) | (np.abs(true) < _SMALLEST_MASK)
        self.exact, self.rounded_gap = self._counted(exact), self._counted(gap)
        self._rounding = self._counted(true - exact) if is_rounded else 0

    @cached_property
    def norm(self) -> float:
        return math.sqrt(squares(self.exact))

    @cached_property
    def smooth_gap(self) -> np.ndarray:
        """`rounded_gap`, without the few elements that may flip."""
        gap = self.rounded_gap
        if not (flips := int(min(1, self._flips) * gap.size)):
            return gap
        gap = gap.copy()
        gap.flat[np.argpartition(np.abs(gap), -flips, axis=None)[-flips:]] = 0
        return gap

    @cached_property
    def gap(self) -> np.ndarray:
        """The gap from the unrounded value, with any biased loss to the result's dtype."""
        if self.expected.is_stochastic:
            return self._beyond_a_spacing(self.smooth_gap)
        return self.smooth_gap + self._rounding  # type: ignore[no-any-return]

    @cached_property
    def step_gap(self) -> np.ndarray:
        """Without what one rounding of an updated value explains."""
        return self._beyond_a_spacing(self.rounded_gap)

    @property
    def step(self) -> tuple[np.ndarray, np.ndarray]:
        """The true gradient, or the true change in what is updated; and its error."""
        olds = self.expected.olds
        return self.change_from(olds[0]) if olds else self.exact, self.step_gap

    def change_from(self, old: np.ndarray) -> np.ndarray:
        return self._counted(np.nan_to_num(self.exact - _real(old), copy=False))

    def _beyond_a_spacing(self, gap: np.ndarray) -> np.ndarray:
        info, cut = ml_dtypes.finfo(self._dtype), self.expected.kind.cut
        share, least = (cut.spacing, cut.smallest) if cut else (info.eps, info.smallest_subnormal)
        spacings = np.maximum(float(share) * np.abs(self.exact), float(least))
        return gap - np.clip(gap, -spacings, spacings)  # type: ignore[no-any-return]

    def _counted(self, array: np.ndarray) -> np.ndarray:
        return array if self.counts.all() else np.where(self.counts, array, 0)


def is_inexact(dtype: np.dtype) -> bool:
    return dtype.kind in "fc" or "float" in dtype.name


def count(flags: np.ndarray) -> int:
    return int(np.count_nonzero(flags))


def inner(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.einsum("i,i", one.ravel(), other.ravel(), dtype=np.float64))


def squares(array: np.ndarray) -> float:
    return inner(array, array)


def _real(array: np.ndarray) -> np.ndarray:
    """`array` as real numbers, with an axis or more. A complex one gains a last axis of two."""
    array = np.atleast_1d(array)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1)
    is_short = is_inexact(array.dtype) and array.dtype.itemsize <= 4
    return array.astype(np.float32 if is_short else np.float64, copy=False)


# How wrong a result is, in figures and in words.


class Finding(NamedTuple):
    """One way in which a result may be wrong."""

    excess: float  # Its error as a multiple of what is allowed.
    name: str
    fault: str  # To follow the result's path in a sentence.


@dataclass(frozen=True)
class Verdict:
    """On one result."""

    path: str
    error: float  # Relative L2 error, or for integers the share that differs. inf if NaN is new.
    new_nans: int
    new_infinities: int
    findings: tuple[Finding, ...]  # The plainest first.

    @property
    def excess(self) -> float:
        return max((each.excess for each in self.findings), default=0.0)

    @property
    def is_wrong(self) -> bool:
        return self.excess > 1

    @property
    def is_spoiled(self) -> bool:
        return bool(self.new_nans or self.new_infinities)

    @property
    def fault(self) -> str:
        return next(each.fault for each in self.findings if each.excess > 1)


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0


def percent(share: float) -> str:
    if share == math.inf:
        return "infinitely far"
    return f"{share:,.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
