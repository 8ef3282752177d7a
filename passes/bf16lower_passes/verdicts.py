"""How far a result is from its f32 value, and the limits that make it wrong."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import astuple, dataclass

import ml_dtypes
import numpy as np

from bf16lower_passes.analysis.result_kinds import ResultKind

# A result that is truly zero, as some gradients are, is measured against its siblings.
SIBLING_SHARE = 1e-3
# The share of a discrete result that may differ, as a multiple of the tolerance.
FLIPS_PER_TOLERANCE = 4
_FEWEST_AT_STAKE = 64  # So that a handful of flips is never a fault in a large mask.
LEAST_COSINE = 0.5
# A huge element that is exactly right is a mask or a sentinel, and would hide the others' error.
_SMALLEST_MASK = 1e4
_CHUNK = 2**17


@dataclass
class Sums:
    """What is added up over one result's elements. Those of its shards can be added in turn."""

    size: float = 0
    differing: float = 0
    new_nans: float = 0
    new_infinities: float = 0
    norm: float = 0  # This and the next four are squared.
    distance: float = 0
    flipped: float = 0  # The part of `distance` that is in the few elements which may flip.
    step: float = 0
    true_step: float = 0
    alignment: float = 0  # The inner product of the two steps.
    trues: float = 0  # Of a mask.

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(*np.add(astuple(self), astuple(other)).tolist())


@dataclass(frozen=True)
class Verdict:
    """How wrong one result is."""

    path: str
    error: float  # Relative L2 error, or for integers the share that differs. inf if NaN is new.
    new_nans: int
    new_infinities: int
    excess: float  # Its error as a multiple of what is allowed.
    fault: str  # What is wrong, to follow its path in a sentence.

    @property
    def is_wrong(self) -> bool:
        return self.excess > 1

    @property
    def is_spoiled(self) -> bool:
        return bool(self.new_nans or self.new_infinities)


def is_inexact(dtype: np.dtype) -> bool:
    return dtype.kind in "fc" or "float" in dtype.name


def measure(
    got: np.ndarray, want: np.ndarray, old: np.ndarray | None, kind: ResultKind, tolerance: float
) -> Sums:
    """`old` is the argument that the result updates, if only its change is to be judged."""
    if kind.measure == "share":
        return Sums(got.size, _count(got != want), trues=_count(want) if want.dtype == bool else 0)
    is_half = is_inexact(got.dtype) and got.dtype.itemsize == 2
    spacing = float(ml_dtypes.finfo(got.dtype).eps) if is_half else 0
    total, gaps = Sums(), []
    with np.errstate(all="ignore"):
        for new, true, *start in _chunks(got, want, *([] if old is None else [old])):
            part = Sums(new.size)
            if not np.isfinite(gap := new - true).all():
                part.new_nans = _count(np.isnan(new) & ~np.isnan(true))
                part.new_infinities = _count(np.isinf(new) & np.isfinite(true))
                finite = np.isfinite(gap)
                gap, true, start = gap[finite], true[finite], [each[finite] for each in start]
            part.norm, part.distance = _dot(true, true), _dot(gap, gap)
            if part.norm >= _SMALLEST_MASK**2:
                unmasked = true[(gap != 0) | (np.abs(true) < _SMALLEST_MASK)]
                part.norm = _dot(unmasked, unmasked)
            if kind.measure == "direction":
                if spacing:  # Stochastic rounding may go to either neighbour.
                    gap -= np.clip(gap, -spacing * np.abs(true), spacing * np.abs(true))
                true_step = np.nan_to_num(true - start[0], copy=False) if start else true
                step = true_step + gap
                part.step, part.true_step = _dot(step, step), _dot(true_step, true_step)
                part.alignment = _dot(step, true_step)
            gaps += [gap] if kind.may_flip else []
            total += part
    if gaps and (count := int(min(1, FLIPS_PER_TOLERANCE * tolerance) * sum(map(len, gaps)))):
        largest = np.partition(np.abs(np.concatenate(gaps)), -count)[-count:]
        total.flipped = _dot(largest, largest)
    return total


def verdicts_of(
    paths: Sequence[str],
    kinds: Sequence[ResultKind],
    sums: Sequence[Sums],
    tolerance: float,
    families: Sequence[Hashable],
) -> list[Verdict]:
    """Results of one family are siblings. With a tolerance, a forward array stands alone, so that
    a huge sibling hides no error; `Judge.ignore_chaos` tells if it is only noise."""
    largest: dict[Hashable, float] = {}
    for family, each in zip(families, sums, strict=True):
        largest[family] = max(largest.get(family, 0), each.norm)
    steps = sum((s for k, s in zip(kinds, sums, strict=True) if k.measure == "direction"), Sums())
    worst_step = max(
        (n for n, kind in enumerate(kinds) if kind.measure == "direction"),
        key=lambda n: sums[n].step + sums[n].true_step - 2 * sums[n].alignment,
        default=None,
    )
    verdicts = []
    for number, (path, kind, each) in enumerate(zip(paths, kinds, sums, strict=True)):
        is_alone = tolerance > 0 and kind.measure == "distance" and each.size > 1
        scale = max(each.norm, 0 if is_alone else SIBLING_SHARE**2 * largest[families[number]])
        error, excess, fault = math.sqrt(_ratio(each.distance, scale)), 0.0, ""
        if each.new_nans or each.new_infinities:
            error = excess = math.inf
            count, what = (each.new_nans, "NaN") if each.new_nans else (each.new_infinities, "inf")
            fault = f"has {what} in {count:,.0f} of {each.size:,.0f} elements, where f32 has none"
        elif kind.measure == "share":
            error = _ratio(each.differing, each.size)
            # A mask of rare events must not pass by being all false.
            rarer = min(each.trues, each.size - each.trues) if each.trues else each.size
            at_stake = min(each.size, max(2 * rarer, _FEWEST_AT_STAKE))
            excess = _ratio(each.differing, FLIPS_PER_TOLERANCE * tolerance * at_stake)
            fault = f"differs from f32's in {_percent(error)} of its elements"
            if at_stake < each.size / 2:
                fault += f", of which {_percent(each.trues / each.size)} are true there"
        elif kind.measure == "distance":
            smooth = math.sqrt(_ratio(max(each.distance - each.flipped, 0), scale))
            excess, fault = _ratio(smooth, tolerance), f"is {_percent(error)} away from f32's"
            fault += f", whose size is {math.sqrt(each.norm):.2g}" if each.size == 1 else ""
        elif kind.measure == "tally":
            allowed = FLIPS_PER_TOLERANCE * tolerance * kind.scale
            excess = _ratio(math.sqrt(each.distance), allowed)
            fault = f"is {_percent(error)} away from f32's"
        elif number == worst_step:  # It answers for all of them.
            cosine = _cosine(steps)
            excess = (1 - cosine) / (1 - LEAST_COSINE)
            verb = "is updated in another direction" if kind.argument else "points another way"
            fault = f"{verb} than in f32 (their cosine is {cosine:.2f})"
        counts = int(each.new_nans), int(each.new_infinities)
        verdicts.append(Verdict(path, error, *counts, excess, fault))
    return verdicts


def _chunks(*arrays: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Real numbers, few enough at a time to stay in the cache."""
    flat = [np.ravel(array) for array in arrays]
    if flat[0].dtype.kind == "c":
        flat = [np.ascontiguousarray(each).view(each.real.dtype) for each in flat]
    is_short = is_inexact(flat[0].dtype) and flat[0].dtype.itemsize <= 4
    for start in range(0, flat[0].size, _CHUNK):
        pieces = (each[start : start + _CHUNK] for each in flat)
        yield [each.astype(np.float32 if is_short else np.float64, copy=False) for each in pieces]


def _count(flags: np.ndarray) -> int:
    return int(np.count_nonzero(flags))


def _dot(one: np.ndarray, other: np.ndarray) -> float:
    product = float(np.einsum("i,i", one, other))
    is_in_range = 1e-25 < abs(product) < math.inf
    return product if is_in_range else float(np.einsum("i,i", one, other, dtype=np.float64))


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0


def _cosine(steps: Sums) -> float:
    if not (steps.step and steps.true_step):
        return float(steps.step == steps.true_step)
    return steps.alignment / math.sqrt(steps.step) / math.sqrt(steps.true_step)


def _percent(share: float) -> str:
    if share == math.inf:
        return "infinitely far"
    return f"{share:,.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
