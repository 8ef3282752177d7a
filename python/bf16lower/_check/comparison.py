"""The lowered function beside the original."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from bf16lower import _compat
from bf16lower._check.trials import Trial, Trials
from bf16lower._lowering.fitting import counted_sizes
from bf16lower_passes.analysis.result_kinds import rounds_anything
from bf16lower_passes.decisions import MULTIPLIED_IN_F32
from bf16lower_passes.policy import Policy
from bf16lower_passes.targets import HARDWARE, detect_target

_SHOWN_RESULTS = 12
_TIMING_SECONDS = 1.0
_ROUNDS = range(3, 200)
_EMULATED = (
    "This device emulates 16-bit matmuls or convolutions in f32. The errors hold for one with\n"
    "16-bit instructions, but the time and memory do not."
)


@dataclass(frozen=True)
class ResultError:
    """How far one result of the lowered function is from the original's."""

    path: str
    # Relative L2 error, or for integers the share that differs. Infinite if a NaN or inf is new.
    error: float
    new_nans: int
    new_infinities: int


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns. Each pair is the original's figure, then the lowered function's.

    Attributes:
        results: for each result, its `path`, `error`, `new_nans` and `new_infinities`.
        seconds: the median time of a call.
        memory: bytes of arguments, results and temporaries, as the compiler plans them.
        errors_against_f32: for a program with 16-bit values of its own, the largest error of a
            result against the same program in f32. Otherwise None.
        is_emulated: this device has no 16-bit instructions for some of the narrowed matmuls or
            convolutions, so `seconds` and `memory` say little about one that has.
    """

    policy: Policy
    results: tuple[ResultError, ...]
    seconds: tuple[float, float]
    memory: tuple[int, int]
    errors_against_f32: tuple[float, float] | None = None
    is_emulated: bool = False

    @property
    def error(self) -> float:
        """The largest error of a result."""
        return max((each.error for each in self.results), default=0.0)

    @property
    def speedup(self) -> float:
        """Above 1, the lowered function is faster."""
        return self.seconds[0] / self.seconds[1]

    @property
    def memory_ratio(self) -> float:
        """Below 1, the lowered function needs less memory."""
        return self.memory[1] / self.memory[0] if self.memory[0] else 1.0

    def __repr__(self) -> str:
        worst = sorted(self.results, key=lambda result: -result.error)[:_SHOWN_RESULTS]
        width = max([len("from f32"), *(len(result.path) for result in worst)])

        def row(name: str, *cells: object) -> str:
            return f"  {name:<{width}}" + "".join(f"{cell:>16}" for cell in cells)

        times = (
            f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"
            for seconds in self.seconds
        )
        sizes = (f"{size / 2**20:,.2f} MiB" for size in self.memory)
        exact = self.errors_against_f32
        lines = [
            f"Under {self.policy}, the largest error is {self.error:.2e}",
            row("", "original", "lowered"),
            row("time", *times, f"{self.speedup:.2f}× speed"),
            row("memory", *sizes, f"{self.memory_ratio:.2f}× size"),
            *([row("from f32", *(f"{e:.2e}" for e in exact))] if exact else []),
            *([_EMULATED] if self.is_emulated else []),
            "",
            row("", "error", "new NaNs", "new infinities"),
            *(row(r.path, f"{r.error:.2e}", r.new_nans, r.new_infinities) for r in worst),
        ]
        if len(self.results) > len(worst):
            lines.append(
                f"  and {len(self.results) - len(worst)} more with less error, in .results"
            )
        return "\n".join(lines)


def comparison_of(trials: Trials, own_results: Callable[[Any], Any]) -> Comparison:
    """`own_results` picks what the user's function returned from all that a trial returns."""
    original, lowered = trials.original(), trials.lowered()
    before, after = (own_results(trial.run().returned) for trial in (original, lowered))
    errors = tuple(
        ResultError(each.path, each.error, each.new_nans, each.new_infinities)
        for each in trials.measure_against(before).verdicts(jax.tree.leaves(after))
    )
    against_f32: Any = None
    if trials.analyse(rounds_anything):
        exact = trials.measure_against(own_results(trials.reference().run().returned))
        against_f32 = tuple(exact.largest_error(jax.tree.leaves(x)) for x in (before, after))
    policy = trials.forms.settings.policy
    memory: Any = tuple(
        sum(counted_sizes(t.compiled.memory_analysis())) for t in (original, lowered)
    )
    seconds = _race(original, lowered)
    return Comparison(policy, errors, seconds, memory, against_f32, _is_emulated(trials))


def _is_emulated(trials: Trials) -> bool:
    device = _compat.devices_of(trials.lowering)[0]  # The report's target may be another.
    hardware = HARDWARE[detect_target(device.platform, device)]
    has_dots = hardware.has_f16_dots if trials.uses_float16 else hardware.has_bf16_dots
    return any(
        each.code == MULTIPLIED_IN_F32
        or (each.action in ("narrowed", "already-narrow") and not has_dots)
        for each in trials.record.report.decisions
    )


def _race(original: Trial, lowered: Trial) -> tuple[float, float]:
    """The two take turns, so that a change in the machine's load falls on both."""
    rounds: list[tuple[float, float]] = []
    while len(rounds) < _ROUNDS.start or (
        len(rounds) < _ROUNDS.stop and sum(map(sum, rounds)) < _TIMING_SECONDS
    ):
        rounds.append((original.run().seconds, lowered.run().seconds))
    return statistics.median(r[0] for r in rounds), statistics.median(r[1] for r in rounds)
