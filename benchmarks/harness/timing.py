"""Time contestants fairly.

The contestants take turns within one run, in a new order each round, so that a change in the
machine's load, or what the last one left running, falls on all of them alike.
"""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from benchmarks.harness.once import timed


@dataclass(frozen=True)
class Timing:
    """One contestant's, from one race."""

    seconds: tuple[float, ...]  # For one call, from each round.

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """The interquartile range, relative to the median."""
        if len(self.seconds) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.seconds, n=4, method="inclusive")
        return (high - low) / self.median

    def speedup_over(self, baseline: "Timing") -> float:
        """The median of the rounds' own ratios, from which a drift in speed cancels."""
        pairs = zip(baseline.seconds, self.seconds, strict=True)
        return statistics.median(theirs / ours for theirs, ours in pairs)

    def __str__(self) -> str:
        scale, unit = (1e3, "ms") if self.median >= 1e-3 else (1e6, "µs")
        return f"{self.median * scale:.1f} {unit} ±{self.spread / 2:.0%}"


def side_by_side(
    timings: Mapping[str, Timing], columns: Mapping[str, Mapping[str, str]] | None = None
) -> list[list[str]]:
    """A table's rows, with speed relative to the first contestant, and any further columns."""
    columns = columns or {}
    baseline = next(iter(timings.values()))
    rows = [["", "time", "speed", *columns]]
    for name, timing in timings.items():
        further = (column[name] for column in columns.values())
        rows.append([name, str(timing), f"{timing.speedup_over(baseline):.2f}×", *further])
    return rows


def with_state(step: Callable[..., Any], state: tuple[Any, ...], *rest: Any) -> Callable[[], Any]:
    """A contestant for `step(*state, *rest)`, whose first results are its next `state`.

    It starts from a copy, so `step` may donate its state and contestants may share an initial one.
    """
    current = jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, jax.Array) else leaf, state)

    def call() -> Any:
        nonlocal current
        results = step(*current, *rest)
        current = results[: len(state)] if isinstance(results, tuple) else (results,)
        return results

    return call


def race(
    contestants: Mapping[str, Callable[[], Any]],
    *,
    rounds: int = 11,
    calls: int = 1,
    warmup: int = 2,
) -> dict[str, Timing]:
    """Time each contestant `rounds` times. A turn is `calls` calls, and waits for their results."""
    turns = {name: in_turns(contestant) for name, contestant in contestants.items()}
    return race_turns(turns, rounds=rounds, calls=calls, warmup=warmup)


def in_turns(contestant: Callable[[], Any]) -> Callable[[int], None]:
    def turn(calls: int) -> None:
        for _ in range(calls - 1):
            contestant()
        jax.block_until_ready(contestant())

    return turn


def race_turns(
    turns: Mapping[str, Callable[[int], None]],
    *,
    rounds: int,
    calls: int,
    warmup: int,
    pause: float = 0,
) -> dict[str, Timing]:
    """`race`, for contestants that make a turn's calls themselves.

    The `pause` before a turn, in seconds, lets the threads of the last one stop spinning.
    """
    for turn in turns.values():
        for _ in range(warmup):
            turn(1)
    names = list(turns)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(names, len(names)):
            time.sleep(pause)
            seconds[name].append(timed(turns[name], calls)[1] / calls)
    return {name: Timing(tuple(times)) for name, times in seconds.items()}


def relative_error(answer: Any, reference: Any) -> float:
    """In the L2 norm, over all leaves together."""
    ours, theirs = (
        np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])
        for tree in (answer, reference)
    )
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def total_bytes(memory: Any) -> int:
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return held + memory.temp_size_in_bytes - memory.alias_size_in_bytes
