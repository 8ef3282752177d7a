"""The lowered function beside the original."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bf16lower._measure.errors import ResultError, largest_error, result_errors
from bf16lower._measure.trials import Trial, Trials
from bf16lower_passes.policy import Policy

_SHOWN_RESULTS = 12
_TIMING_SECONDS = 1.0
_ROUNDS = range(3, 200)


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns. Each pair is the original's figure, then the lowered function's.

    Attributes:
        results: for each result, its `path`, `error`, `new_nans` and `new_infinities`.
        seconds: the median time of a call.
        memory: bytes of arguments, results and temporaries, as the compiler plans them.
    """

    policy: Policy
    results: tuple[ResultError, ...]
    seconds: tuple[float, float]
    memory: tuple[int, int]

    @property
    def error(self) -> float:
        """The largest relative L2 error of a result."""
        return largest_error(self.results)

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
        width = max([len("memory"), *(len(result.path) for result in worst)])

        def row(name: str, *cells: object) -> str:
            return f"  {name:<{width}}" + "".join(f"{cell:>16}" for cell in cells)

        times = (
            f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"
            for seconds in self.seconds
        )
        sizes = (f"{size / 2**20:,.2f} MiB" for size in self.memory)
        lines = [
            f"Under {self.policy}, the largest error is {self.error:.2e}",
            row("", "original", "lowered"),
            row("time", *times, f"{self.speedup:.2f}× speed"),
            row("memory", *sizes, f"{self.memory_ratio:.2f}× size"),
            "",
            row("", "error", "new NaNs", "new infinities"),
            *(row(r.path, f"{r.error:.2e}", r.new_nans, r.new_infinities) for r in worst),
        ]
        if len(self.results) > len(worst):
            lines.append(
                f"  and {len(self.results) - len(worst)} more with less error, in .results"
            )
        return "\n".join(lines)


def compare(fun: Callable[..., Any], *args: Any, policy: Policy | str | None = None) -> Comparison:
    """Run `fun(*args)` as written and lowered, and measure error, time and memory.

    `fun` may be plain, jitted or decorated. Donated arguments are not consumed, and the rounding
    counter does not advance.
    """
    trials = Trials("compare", fun, args, policy)
    original, lowered = trials.original(), trials.lowered(trials.policy)
    errors = result_errors(trials.results(original.run()), trials.results(lowered.run()))
    memory = (original.memory, lowered.memory)
    return Comparison(trials.policy, errors, _race(original, lowered), memory)


def _race(original: Trial, lowered: Trial) -> tuple[float, float]:
    """The two take turns, so that a change in the machine's load falls on both."""
    rounds: list[tuple[float, float]] = []
    while len(rounds) < _ROUNDS.start or (
        len(rounds) < _ROUNDS.stop and sum(map(sum, rounds)) < _TIMING_SECONDS
    ):
        rounds.append((original.timed()[1], lowered.timed()[1]))
    return statistics.median(r[0] for r in rounds), statistics.median(r[1] for r in rounds)
