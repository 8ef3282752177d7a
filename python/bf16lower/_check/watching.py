"""Catch bf16 state that no rule can tell from a pure function, by how the function is called.

`w * decay` reads like `logits * scale`. But only state comes back as the same argument call after
call, and then changes by little.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from bf16lower._check.trials import Run, Trials
from bf16lower._jitting.jit_options import signature_of
from bf16lower._warnings import STAGE
from bf16lower_passes.decisions import Decision, Source

STREAK = 32
LARGEST_CHANGE = 1 / 16
_MOST_CALLS = 3 * STREAK  # A pure function is not watched for ever.


class Suspect(NamedTuple):
    """A bf16 argument that may be state."""

    path: str
    source: Source | None  # Of the result that is computed from it.


def suspects_of(trials: Trials) -> dict[int, Suspect]:
    """The arguments that might be state, by their places among the leaves."""
    if trials.forms.settings.state is not None:
        return {}
    told = {each.path for each in trials.record.report.decisions if each.action != "kept"}
    doubted = {path: at for path, at in trials.updated_arguments.items() if path not in told}
    return {n: Suspect(p, doubted[p]) for n, p in enumerate(trials.paths) if p in doubted}


class Watch:
    """Follows the suspects through a function's first calls."""

    def __init__(self, suspects: dict[int, Suspect]) -> None:
        self._doubts = suspects
        self._streaks = dict.fromkeys(self._doubts, 0)
        self._sources: dict[int, int] = {}  # For each of those arguments, the result that it was.
        self._results: dict[int, tuple[int, weakref.ref[Any]]] = {}  # The last call's, by id.
        self._calls = 0

    @property
    def has_given_up(self) -> bool:
        return self._calls >= _MOST_CALLS

    @property
    def is_over(self) -> bool:
        return not self._doubts or self.has_given_up

    def is_due(self, leaves: Sequence[Any]) -> bool:
        """Note a call's arguments. Whether one has now come back often enough to be judged."""
        self._calls += 1
        for number in self._doubts:
            leaf = leaves[number]
            source, result = self._results.get(id(leaf), (-1, lambda: None))
            is_back = result() is leaf
            goes_on = is_back and self._sources.get(number, source) == source
            self._streaks[number] = self._streaks[number] + 1 if goes_on else int(is_back)
            self._sources[number] = source
        return max(self._streaks.values()) >= STREAK

    def note_results(self, returned: Any) -> None:
        leaves = enumerate(jax.tree.leaves(returned))
        self._results = {id(x): (n, weakref.ref(x)) for n, x in leaves if isinstance(x, jax.Array)}

    def judge(self, trials: Trials, run: Run) -> dict[int, Suspect]:
        """End the watch. Returns the arguments that are state, by their places among the leaves."""
        results, found = jax.tree.leaves(run.returned), {}
        for number, doubt in self._doubts.items():
            old, new = trials.leaves[number], results[self._sources[number]]
            is_back = self._streaks[number] >= STREAK and old.shape == new.shape
            if is_back and trials.measure_against(old).largest_error([new]) < LARGEST_CHANGE:
                found[number] = doubt
        self._doubts = {}
        return found


def state_fault(trials: Trials, found: dict[int, Suspect]) -> tuple[Decision, tuple[int, ...]]:
    """The warning about these arguments, and the `state=` that mends it."""
    settings, first = trials.forms.settings, next(iter(found.values()))
    more = f" (and {len(found) - 1} more)" if len(found) > 1 else ""
    fault = (
        f"{settings.name}'s bf16 argument {first.path}{more} keeps coming back with a small "
        "change, so it is state, and rounding to nearest loses its updates"
    )
    numbers = state_numbers(trials, list(found))
    remedy = f"pass state={numbers} to precision_lower"
    if settings.is_unedited:
        remedy = 'keep it in f32, or use Policy(check="repair")'
    place: dict[str, Any] = {"source": first.source, "path": first.path}
    return Decision(STAGE, "warning", "", fault, remedy, code="watched-state", **place), numbers


def state_numbers(trials: Trials, places: Sequence[int]) -> tuple[int, ...]:
    """What `state=` must be, to name the leaves at `places` beside the state that is known."""
    known = set(trials.record.report.state)
    wanted = {*places, *(n for n, path in enumerate(trials.paths) if path in known)}
    dynamic = trials.forms.arguments.dynamic(trials.args, trials.kwargs)
    owners = [name for name, tree in dynamic.items() for _ in jax.tree.leaves(tree)]
    parameters = signature_of(trials.forms.fun).parameters
    numbers = {name: number for number, name in enumerate(parameters)}
    found = (numbers.get(owners[place], owners[place]) for place in wanted)  # type: ignore[arg-type]
    return tuple(sorted({number for number in found if isinstance(number, int)}))
