"""Judge each row, column, channel and head of a forward result against its own size and variation.

docs/check.md has the limits.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from bf16lower_passes.check.gaps import Finding, Gaps, is_inexact, percent

_FEWEST_ELEMENTS, _FEWEST_PARTS = 16, 3
_FAR_WORSE = 8  # As a multiple of the median part's error.
_WIDEST_SPREAD = 2.6  # The median over the lower quartile. For normal draws it is 2.1.
_FALSE_ALARMS = 0.05  # Their chance, at that spread.
_ZERO = 1e-4  # Of the median part. A smaller one is zero by design, and is measured against that.
_NEARLY_DEAD = 0.25  # Of the median part: the least that one behind a nonlinearity counts as.
_CONSTANT = 3e-3  # What varies by a smaller share of its size is constant, as far as sums can tell.
_OWN_ROUNDINGS = 4  # The spacings of a 16-bit result that are no loss of its variation.


class _Sums(NamedTuple):
    """Over each part of an array."""

    values: np.ndarray
    squares: np.ndarray
    gaps: np.ndarray
    squared_gaps: np.ndarray


def findings_of_parts(gaps: Gaps, tolerance: float, by_variation: bool) -> Iterator[Finding]:
    kind, dtype = gaps.expected.kind, gaps.got.sample.dtype
    if kind.may_flip or len(gaps.got.shape) < 2 or not is_inexact(dtype) or dtype.kind == "c":
        return
    spacing = _OWN_ROUNDINGS * float(ml_dtypes.finfo(dtype).eps)
    for name, count, sums in _groups(gaps):
        size, error = np.sqrt(sums.squares), np.sqrt(sums.squared_gaps)
        yield from _worst(name, error, size, tolerance, kind.saturates, "is {} away from f32's")
        if by_variation:
            variation = np.sqrt(np.maximum(sums.squares - sums.values**2 / count, 0))
            lost = np.sqrt(np.maximum(sums.squared_gaps - sums.gaps**2 / count, 0))
            lost = np.where(variation > _CONSTANT * size, (lost - spacing * size).clip(0), 0)
            fault = "varies in a way that is {} off"
            yield from _worst(name, lost, variation, 2 * tolerance, kind.saturates, fault)


def _worst(
    name: str, errors: np.ndarray, sizes: np.ndarray, limit: float, saturates: bool, fault: str
) -> Iterator[Finding]:
    if not sizes.any():
        return
    usual = float(np.median(sizes[sizes > _ZERO * np.quantile(sizes, 0.9)]))
    least = np.where(sizes < _ZERO * usual, usual, _NEARLY_DEAD * usual * saturates)
    shares = errors / np.maximum(sizes, least)
    worst, ordinary = np.unravel_index(shares.argmax(), shares.shape), np.median(shares[sizes > 0])
    far = max(_FAR_WORSE, _by_chance(sizes, shares))
    where = name.format(", ".join(map(str, worst)))
    text = f"has {where} that {fault.format(percent(shares[worst]))}"
    excess = float(shares[worst] / max(limit, far * ordinary))
    yield Finding(excess, "part", f"{text}, where others are {percent(ordinary)} off")


def _by_chance(sizes: np.ndarray, shares: np.ndarray) -> float:
    """How many times the median share the worst may be. If a part's elements are much alike, its
    size is one random draw, and may be nearly zero. Then the ordinary shares are spread out too."""

    def spread(values: np.ndarray) -> float:
        low, middle = np.quantile(values[values > 0], [0.25, 0.5]) if values.any() else (1, 1)
        return float(middle / low)

    if (of_sizes := spread(sizes)) > _WIDEST_SPREAD:  # They differ by design.
        return 1
    return float(min(of_sizes, spread(shares)) ** math.log2(sizes.size / _FALSE_ALARMS))


def _groups(gaps: Gaps) -> Iterator[tuple[str, int, _Sums]]:
    """For each way to divide the array: how to name a part, its elements, and the parts' sums."""
    from bf16lower_kernels.probes import LARGEST_SKETCHED, matrix_split

    got, want = gaps.got, gaps.expected.value
    is_sketched = bool(got.sketches and want.sketches)
    is_sketched = is_sketched and np.abs(gaps.exact).max() < LARGEST_SKETCHED / 10
    shape = got.shape if is_sketched else gaps.exact.shape
    axes, split = range(len(shape)), matrix_split(shape)
    for side, (kept, summed) in enumerate(
        ((axes[:split], axes[split:]), (axes[split:], axes[:split]))
    ):
        if not is_sketched:
            exact, gap = gaps.exact.astype(np.float64), gaps.gap.astype(np.float64)
            sums = _Sums(*(each.sum(tuple(summed)) for each in (exact, exact**2, gap, gap**2)))
        elif got.sketches[side].size:
            sums = _estimated(got.sketches[side], want.sketches[side], [shape[a] for a in summed])
        else:
            continue
        for own in dict.fromkeys([tuple(kept), *((axis,) for axis in kept)]):
            others = tuple(at for at, axis in enumerate(kept) if axis not in own)
            parts = math.prod(shape[axis] for axis in own)
            if parts >= _FEWEST_PARTS and (count := math.prod(shape) // parts) >= _FEWEST_ELEMENTS:
                index = ", ".join("{}" if a == own[0] else ":" for a in axes if a not in own[1:])
                name = f"a part, [{index}]," if shape == got.shape else "a part"
                yield name, count, _Sums(*(each.sum(others) for each in sums))


def _estimated(got: np.ndarray, want: np.ndarray, shape: list[int]) -> _Sums:
    """A sum of a part's gaps with random signs has their sum of squares as its variance."""
    from bf16lower_kernels.probes import signs

    count, want = math.prod(shape), want.astype(np.float64)
    gaps = got[..., :-1] - want[..., :-1]
    totals = signs(np, shape).reshape(count, -1).sum(0, dtype=np.float64)
    centred = (gaps - gaps[..., -1:] * totals / count)[..., :-1]
    squared = np.mean(centred**2, -1) + gaps[..., -1] ** 2 / count
    return _Sums(want[..., -2], want[..., -1], gaps[..., -1], squared)
