"""Find the few ops that hold most of the error, and keep just those in f32.

One compiled program has a run-time switch on each place where a value is rounded: an operand, a
stored activation or the wire. A search halves the group of ops that has the most error on its own,
until one op stands out; that op is kept; and so on.
"""

import dataclasses
import heapq
import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tqdm.auto import tqdm

from bf16lower._measure.errors import largest_error, result_errors
from bf16lower._measure.trials import Trials
from bf16lower_passes.decisions import Decision
from bf16lower_passes.policy import Policy
from bf16lower_passes.transforms.gate_roundings import gate_for

# The switched program adds in another order, so a policy is checked as it will really run. If it
# falls short, the search goes on to these shares of the tolerance.
_GOALS = (1.0, 0.9, 0.7, 0.4)


def tune(
    fun: Callable[..., Any],
    *args: Any,
    tolerance: float,
    policy: Policy | str | None = None,
    metric: Callable[[Any, Any], Any] | None = None,
) -> Policy:
    """`policy`, with the cheapest `keep` found that meets `tolerance` on these arguments.

    Args:
        fun: a plain, jitted or decorated function.
        tolerance: the largest error to accept.
        policy: where to start; by default the decorator's, or the one in force.
        metric: `metric(original, lowered)` gives the error of the results, in place of `compare`'s.

    Raises:
        ValueError: if no `keep` meets the tolerance. The message gives the best error reached.
    """
    if not isinstance(tolerance, numbers.Real) or not tolerance >= 0:
        raise ValueError(f"The tolerance cannot be {tolerance!r}; use a number, 0 or more.")
    if metric is not None and not callable(metric):
        raise TypeError(f"The metric cannot be {metric!r}; pass a function of two results.")
    trials = Trials("tune", fun, args, policy)
    with tqdm(desc="tune", unit=" runs") as progress:
        return _tune(trials, _Judge(trials, metric, progress), tolerance)


class _Judge:
    def __init__(self, trials: Trials, metric: Callable[..., Any] | None, progress: Any) -> None:
        self._trials = trials
        self._metric = metric or (lambda a, b: largest_error(result_errors(a, b)))
        self._progress = progress
        self._original = trials.results(trials.original().run())

    def __call__(self, returned: Any, kept: int | None = None) -> float:
        measured = self._metric(self._original, self._trials.results(returned))
        try:
            error = float(measured)
        except (TypeError, ValueError):
            raise TypeError(
                "The metric must return one number; reduce it, as with .mean()."
            ) from None
        if kept is not None:
            self._progress.set_postfix(kept=kept, error=f"{error:.3g}", refresh=False)
        self._progress.update()
        return math.inf if math.isnan(error) else error


def _tune(trials: Trials, judge: _Judge, tolerance: float) -> Policy:
    start = trials.policy
    best = judge(trials.lowered(start).run(), 0)
    if best <= tolerance:
        return start
    gates, costs = _rounding_sites(trials.report().decisions)

    def keeping(kept: Iterable[str]) -> Policy:
        return dataclasses.replace(start, keep=(*start.keep, *kept))

    def compile_and_run(rounded: set[str]) -> Any:
        return trials.lowered(keeping(each for each in costs if each not in rounded)).run()

    if costs:
        switched = trials.gated(tuple(gates))
        search = _Search(costs, lambda on: switched({g for g in gates if gates[g] in on}), judge)
        exact = _Search(costs, compile_and_run, judge)
        for goal in _GOALS if search.error(set(costs)) <= tolerance else ():
            kept = search.meet(goal * tolerance)
            best = min(best, exact.error(set(kept)))
            if best <= tolerance:
                return keeping(kept)
        best = min(best, exact.error(set(costs)))
        if best <= tolerance:
            # No switch can round the partial sums of a sharded op, so only compiling shows those.
            has_sums = any(gate.endswith(":wire") for gate in gates)
            return keeping(exact.meet(tolerance) if has_sums else costs)
    raise ValueError(
        f"No keep meets the tolerance {tolerance:.3g}: the best error reached is {best:.3g}, and "
        "it does not come from operands, stored activations or the wire; raise the tolerance, or "
        'start from a policy with upcast=False or rounding="nearest".'
    )


def _rounding_sites(decisions: Iterable[Decision]) -> tuple[dict[str, str], Counter[str]]:
    """The op identifier of each gate, and what keeping each op costs, in FLOPs and bytes sent."""
    gates, costs = {}, Counter[str]()
    for decision in decisions:
        if gate := gate_for(decision):
            gates[gate] = decision.id
            costs[decision.id] += decision.flops + decision.bytes_before - decision.bytes_after
    return gates, costs


class _Search:
    def __init__(
        self, costs: dict[str, int], run: Callable[[set[str]], Any], judge: _Judge
    ) -> None:
        self._costs, self._run, self._judge = costs, run, judge
        self._errors: dict[frozenset[str], float] = {}
        self._ranking = self._worst_first()
        self._suspects: list[str] = []

    def error(self, kept: set[str]) -> float:
        if (key := frozenset(kept)) not in self._errors:
            self._errors[key] = self._judge(self._run(self._costs.keys() - kept), len(kept))
        return self._errors[key]

    def meet(self, goal: float) -> list[str]:
        """Keep the worst ops until the goal is met, then give back those that it can spare."""
        while len(self._suspects) < len(self._costs) and (
            not self._suspects or self.error(set(self._suspects)) > goal
        ):
            self._suspects.append(next(self._ranking))
        kept = set(self._suspects)
        for suspect in sorted(self._suspects[:-1], key=self._costs.__getitem__, reverse=True):
            if self.error(kept - {suspect}) <= goal:
                kept.remove(suspect)
        return [identifier for identifier in self._costs if identifier in kept]

    def _worst_first(self) -> Iterator[str]:
        groups = [(-math.inf, list(self._costs))]
        while groups:
            _, group = heapq.heappop(groups)
            if len(group) == 1:
                yield group[0]
                continue
            for half in (group[: len(group) // 2], group[len(group) // 2 :]):
                heapq.heappush(groups, (-self._judge(self._run(set(half))), half))
