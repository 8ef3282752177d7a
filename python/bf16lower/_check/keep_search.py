"""Find the few ops that hold most of the error, and keep just those in f32.

One compiled program has a run-time switch on each place where a value is rounded: an operand, a
stored activation or the wire. A search halves the group of ops that has the most error on its own,
until one op stands out; that op is kept; and so on.
"""

from __future__ import annotations

import dataclasses
import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from bf16lower._check.calls import DirectCall
from bf16lower_passes.check.gates import gate_for
from bf16lower_passes.decisions import Decision
from bf16lower_passes.policy import Policy

# Gives the error of a run, and is told how many ops were kept in it, if it was of a whole policy.
ErrorOf = Callable[[Any, int | None], float]

# The switched program adds in another order, so a policy is checked as it will really run. If it
# falls short, the search goes on to these shares of the tolerance.
_GOALS = (1.0, 0.9, 0.7, 0.4)
_CHEAP_SHARE, _LITTLE = 0.05, 0.2


class KeepSearch:
    """Searches for a policy under which the error is small enough.

    Attributes:
        best_error: the least that any policy has reached.
        culprit: once a policy is found, a decision about the op in its `keep` with the most error.
    """

    def __init__(
        self, call: DirectCall, error_of: ErrorOf, is_late: Callable[[], bool] = bool
    ) -> None:
        self._call, self._error_of, self._is_late = call, error_of, is_late
        self._start = call.settings.policy
        self._gates: dict[str, Decision] = {}
        self._costs = Counter[str]()  # Of keeping each op, in FLOPs and bytes sent.
        for decision in call.record.report.decisions:
            if gate := gate_for(decision):
                self._gates[gate] = decision
                saved = decision.bytes_before - decision.bytes_after
                self._costs[decision.id] += decision.flops + saved
        self._compiled = Search(self._costs, self._compile_and_run, error_of, is_late)
        self.best_error = math.inf
        self.culprit: Decision | None = None

    def cheapest(self, tolerance: float) -> Policy | None:
        """The starting policy, with the cheapest `keep` found that meets `tolerance`."""
        if self._meets([], tolerance):
            return self._start
        if not self._costs:
            return None
        everything = list(self._costs)
        for goal in _GOALS if self._switched.error(set(everything)) <= tolerance else ():
            if self._meets(kept := self._switched.meet(goal * tolerance), tolerance):
                return self._found(kept, self._switched)
            if self._is_late():
                break
        if not self._meets(everything, tolerance):
            return None
        # No switch can round the partial sums of a sharded op, so only compiling shows those.
        if any(gate.endswith(":wire") for gate in self._gates):
            return self._found(self._compiled.meet(tolerance), self._compiled)
        return self._found(everything, self._switched)

    def cheapest_for_part(
        self, part: DirectCall, error_of: ErrorOf, tolerance: float
    ) -> Policy | None:
        """What mends the few results that `part` computes, if that mends all the others too."""
        if (
            not self._costs
            or (search := self._switching(part, error_of)).error(set(self._costs)) > tolerance
        ):
            return None
        kept = search.meet(tolerance)
        return self._found(kept, search) if self._meets(kept, tolerance) else None

    def kept_by(self, policy: Policy) -> list[Decision]:
        """A decision about each op that a policy from `cheapest` adds to `keep`."""
        by_id = {decision.id: decision for decision in self._gates.values()}
        return [by_id[identifier] for identifier in policy.keep[len(self._start.keep) :]]

    @cached_property
    def _switched(self) -> Search:
        return self._switching(self._call, self._error_of)

    def _switching(self, call: DirectCall, error_of: ErrorOf) -> Search:
        run, _ = call.switched(len(self._gates), gated=tuple(self._gates))
        owners = [decision.id for decision in self._gates.values()]
        return Search(
            self._costs, lambda on: run([each in on for each in owners]), error_of, self._is_late
        )

    def _meets(self, kept: Iterable[str], tolerance: float) -> bool:
        error = self._compiled.error(set(kept))
        self.best_error = min(self.best_error, error)
        return error <= tolerance

    def _found(self, kept: list[str], search: Search) -> Policy:
        worst = next((suspect for suspect in search.suspects if suspect in kept), kept[0])
        self.culprit = next(each for each in self._gates.values() if each.id == worst)
        return self._keeping(kept)

    def _keeping(self, kept: Iterable[str]) -> Policy:
        return dataclasses.replace(self._start, keep=(*self._start.keep, *kept))

    def _compile_and_run(self, rounded: set[str]) -> Any:
        policy = self._keeping(each for each in self._costs if each not in rounded)
        call = self._call if policy == self._start else self._call.under(policy=policy)
        return call.lowered()()


class Search:
    """Over named roundings, each with the cost of doing without it. `run` takes those to round.

    Once it `is_late`, it halves only the groups that would cost much to keep, and so ends in a few
    runs.
    """

    def __init__(
        self,
        costs: dict[str, int],
        run: Callable[[set[str]], Any],
        judge: ErrorOf,
        is_late: Callable[[], bool],
    ) -> None:
        self._costs, self._run, self._judge, self._is_late = costs, run, judge, is_late
        self._errors: dict[frozenset[str], float] = {}
        self._ranking = self._worst_first()
        self.suspects: list[str] = []

    def error(self, kept: set[str]) -> float:
        if (key := frozenset(kept)) not in self._errors:
            self._errors[key] = self._judge(self._run(self._costs.keys() - kept), len(kept))
        return self._errors[key]

    def meet(self, goal: float) -> list[str]:
        """Keep the worst ops until the goal is met, then give back those that it can spare."""
        while len(self.suspects) < len(self._costs) and (
            not self.suspects or self.error(set(self.suspects)) > goal
        ):
            self.suspects += next(self._ranking)
        kept = set(self.suspects)
        for suspect in sorted(self.suspects[:-1], key=self._costs.__getitem__, reverse=True):
            if self._is_late():
                break
            if self.error(kept - {suspect}) <= goal:
                kept.remove(suspect)
        return [identifier for identifier in self._costs if identifier in kept]

    def _worst_first(self) -> Iterator[list[str]]:
        # A half that has nearly all of its group's error, or little of it, speaks for the other.
        groups, total = [(-self.error(set()), list(self._costs))], sum(self._costs.values())
        while groups:
            whole, group = heapq.heappop(groups)
            is_cheap = sum(map(self._costs.__getitem__, group)) <= _CHEAP_SHARE * total
            if len(group) == 1 or (is_cheap and self._is_late()):
                yield group
                continue
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            first = self._judge(self._run(set(halves[0])), None)
            if _LITTLE < first / (-whole or math.nan) < 1 - _LITTLE**2 or math.isinf(whole):
                second = self._judge(self._run(set(halves[1])), None)
            else:
                second = math.sqrt(max(whole**2 - first**2, 0))
            for error, half in zip((first, second), halves, strict=True):
                heapq.heappush(groups, (-error, half))
