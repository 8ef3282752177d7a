"""The one judge of results, for the decorator's check, `compare`, `tune` and `bf16-opt --check`."""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bf16lower_passes.analysis.result_kinds import ResultKind
from bf16lower_passes.verdicts import Sums, Verdict, is_inexact, measure, verdicts_of

# In chaos, errors of any origin grow to about the same size.
_BEYOND_NOISE = 100


@dataclass(frozen=True)
class Expected:
    """One result's right value, and how another is judged against it."""

    path: str
    value: Any
    kind: ResultKind
    old: Any = None  # The argument that it updates.
    family: Hashable = None  # A result that is truly zero is measured against these siblings.

    @classmethod
    def plain(cls, path: str, value: Any, family: Hashable = None) -> "Expected":
        """Its own error, whatever it is for."""
        is_float = _is_numeric(value) and is_inexact(value.dtype)
        return cls(path, value, ResultKind("distance" if is_float else "share"), family=family)


class Holder:
    """Where the arrays are. By default, whole and in this process."""

    def parts(self, *arrays: Any) -> Iterator[list[np.ndarray]]:
        """This process's parts of arrays of one shape. Each element is in one process's."""
        yield [np.asarray(array) for array in arrays]

    def total(self, numbers: Sequence[Any]) -> np.ndarray:
        """The sum over the processes."""
        return np.asarray(numbers, np.float64)


class Judge:
    """Judges the flat results of any number of runs. With no tolerance it only measures them.

    Attributes:
        ignored: the paths of the results that f32 itself cannot repeat.
    """

    def __init__(
        self,
        expected: Sequence[Expected],
        tolerance: float = 0,
        holder: Holder | None = None,
        uses_float16: bool = False,
    ) -> None:
        self._places = [number for number, each in enumerate(expected) if _is_numeric(each.value)]
        self._expected = [expected[number] for number in self._places]
        self._tolerance, self._holder = tolerance, holder or Holder()
        self._uses_float16 = uses_float16
        self.ignored: set[str] = set()
        self._ever_spoiled: set[str] = set()  # Those in which f32 even makes NaNs by chance.

    def verdicts(self, results: Sequence[Any]) -> list[Verdict]:
        """One for each result that holds numbers."""
        expected = self._expected
        pairs = zip(self._places, expected, strict=True)
        rows = [dataclasses.astuple(self._sums(results[place], each)) for place, each in pairs]
        sums = [Sums(*row) for row in self._holder.total(rows).tolist()] if rows else []
        paths, kinds = [each.path for each in expected], [each.kind for each in expected]
        return verdicts_of(paths, kinds, sums, self._tolerance, [each.family for each in expected])

    def counted(self, results: Sequence[Any]) -> list[Verdict]:
        """The verdicts that count: not on chaos, nor on an overflow that the program handles."""
        return [
            verdict
            for verdict, each in zip(self.verdicts(results), self._expected, strict=True)
            if verdict.path not in (self._ever_spoiled if verdict.is_spoiled else self.ignored)
            and not (each.kind.handles_overflow and self._uses_float16)
        ]

    def worst(self, results: Sequence[Any]) -> Verdict | None:
        return max(self.counted(results), key=lambda verdict: verdict.excess, default=None)

    def excess(self, results: Sequence[Any]) -> float:
        """The worst error, as a multiple of what is allowed."""
        return worst.excess if (worst := self.worst(results)) else 0.0

    def largest_error(self, results: Sequence[Any]) -> float:
        return max((verdict.error for verdict in self.verdicts(results)), default=0.0)

    def ignore_chaos(self, perturbed: Sequence[Any], lowered: Sequence[Any]) -> None:
        """From now on, leave out the results that are wrong in f32 from perturbed inputs."""
        kinds = (each.kind for each in self._expected)
        pairs = list(zip(self.verdicts(perturbed), kinds, strict=True))
        measures = {kind.measure for verdict, kind in pairs if verdict.is_wrong}
        together = {"direction"} & measures  # Those are judged as one.
        self.ignored = {v.path for v, kind in pairs if v.is_wrong or kind.measure in together}
        self._ever_spoiled = {verdict.path for verdict, _ in pairs if verdict.is_spoiled}
        if self.worst(lowered) is None:  # What is nearly zero, like a residual, is not chaotic.
            errors = zip(self.verdicts(lowered), pairs, strict=True)
            self.ignored -= {
                ours.path
                for ours, (noise, kind) in errors
                if kind.measure == "distance"
                and _BEYOND_NOISE * noise.error < ours.error < math.inf
            }

    def _sums(self, result: Any, expected: Expected) -> Sums:
        old, kind, total = expected.old, expected.kind, Sums()
        has_old = kind.measure == "direction" and old is not None and np.shape(old) == result.shape
        for new, true, *start in self._holder.parts(result, expected.value, *[old] * has_old):
            total += measure(new, true, next(iter(start), None), kind, self._tolerance)
        return total


def _is_numeric(value: Any) -> bool:
    """Not so for a token or a PRNG key."""
    return isinstance(getattr(value, "dtype", None), np.dtype) and value.dtype.itemsize > 0
