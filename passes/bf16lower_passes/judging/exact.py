"""The judge of a program that rounds nothing. Only the order of its additions may differ."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bf16lower_passes.judging.gaps import Digest, Expected, Gaps, is_inexact
from bf16lower_passes.judging.judge import Judge
from bf16lower_passes.judging.steps import Step, leaf_errors
from bf16lower_passes.judging.verdicts import Finding, Verdict, percent
from bf16lower_passes.policy import Policy

# The limit on a forward result, and on a leaf of a gradient as multiples of that. Another order of
# additions switches a few ReLUs, and each moves a gradient.
_TOLERANCE, _LEAF, _LEAF_AFTER_FLIPS = 1e-4, 10, 100
_BEYOND_NOISE = 8


class ExactJudge(Judge):
    """A tolerance above the default loosens its limits in proportion."""

    # Well above what the order of additions does, so that a near tie is broken anew.
    perturbation = 2**-18

    def __init__(
        self,
        expected: Sequence[Expected],
        tolerance: float,
        uses_float16: bool = False,
        earlier: Mapping[int, float] | None = None,
    ) -> None:
        self._tight = _TOLERANCE * max(1, tolerance / Policy().tolerance)
        super().__init__(expected, min(tolerance, self._tight), uses_float16, earlier)

    def ignore_chaos(self, noise: Sequence[Verdict], lowered: Sequence[Digest]) -> None:
        """From now on, leave out the results that perturbed inputs move nearly as far."""
        is_step = [each.kind.measure == "direction" for each in self._expected]
        steps = (verdict.excess for verdict, flag in zip(noise, is_step, strict=True) if flag)
        of_steps = max(steps, default=0)  # Those are judged as one.
        self.ignored |= {
            ours.path
            for ours, chance, flag in zip(self.verdicts(lowered), noise, is_step, strict=True)
            if 1 < ours.excess <= _BEYOND_NOISE * (of_steps if flag else chance.excess)
        }
        self._ever_spoiled |= {verdict.path for verdict in noise if verdict.is_spoiled}

    def ignore_own_noise(self, lowered: Sequence[Digest], perturbed: Sequence[Digest]) -> None:
        """The same, for the results that perturbed inputs move as far in the lowered program."""
        moved = []
        for before, after, each in zip(lowered, perturbed, self._expected, strict=True):
            sample = each.value.sample
            if is_inexact(sample.dtype):
                with np.errstate(all="ignore"):
                    sample = sample + np.nan_to_num(
                        after.sample - before.sample, posinf=0, neginf=0
                    )
            moved.append(replace(each.value, sample=sample))
        self.ignore_chaos(self.verdicts(moved), lowered)

    def _judge_forward(
        self, number: int, gaps: Gaps, error: float, scale: float
    ) -> Iterator[Finding]:
        is_whole = not is_inexact(gaps.expected.value.sample.dtype)
        # XLA truncates a float to an integer in some fusions, and rounds it in others.
        is_off_by_one = is_whole and np.abs(gaps.rounded_gap).max() <= 1
        return super()._judge_forward(number, gaps, error, math.inf if is_off_by_one else scale)

    def _findings_of_steps(
        self, steps: Mapping[int, Step], floors: Mapping[int, float]
    ) -> list[tuple[int, Finding]]:
        found = super()._findings_of_steps(steps, floors)
        for number, error in leaf_errors(steps, floors).items():
            kind = steps[number].kind
            allowed = self._tight * (_LEAF_AFTER_FLIPS if kind.may_flip else _LEAF)
            what = "has an update that is" if kind.arguments else "is a gradient that is"
            found.append((number, Finding(error / allowed, "leaf", f"{what} {percent(error)} off")))
        return found
