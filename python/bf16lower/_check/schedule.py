"""When a function is checked again: at calls 2, 4, 8 and so on, while that costs little."""

import math
from dataclasses import dataclass, field
from typing import Any

NEVER = 2**29  # Calls.
_QUICK_SECONDS, _MOST_SHARE = 0.05, 0.05
# A first run also pays to set things up, so it may take this many times as long as the next.
_START_UP = 4
_MOST_RETRIES = 3
_WINDOW = 8  # The calls in which a function's other signatures may turn up, to be checked too.


@dataclass(eq=False)
class CheckHistory:
    """How the checks of one signature have gone."""

    calls: int = 0  # Those at which it was due.
    runs: int = 0  # Of its reference.
    seconds: float = math.inf  # The least that a call has taken.
    cost: float = 0  # The seconds of its last check, without compiling.
    excess: float | None = None  # The worst error so far, as a multiple of what is allowed.
    is_over: bool = False  # It was wrong and that has been said, or it can never be judged.
    is_owed: bool = False  # Its last check raised, or was interrupted, so its next call is checked.
    sizes: dict[int, float] = field(default_factory=dict)  # `Judge.sizes`.
    stall: Any = None  # Follows the weights whose gradients it returns.


class Schedule:
    """For the calls of one function that the same processes make. `period` is `check_every`."""

    def __init__(self, period: int | None) -> None:
        self.calls = 0
        self._period, self._spent = period, 0.0
        self._next, self._closes = 1 + (period or 1), 0
        self._known: set[CheckHistory] = set()
        self._done: set[CheckHistory] = set()  # In the latest round.

    @property
    def calls_left(self) -> int:
        """Until one must be looked at, counting that one."""
        if self.calls < self._closes and not self._known <= self._done:
            return 0
        return self._next - self.calls if self._known or self._done else NEVER

    def advance(self) -> None:
        """Count a call that did not go straight to JAX's cache."""
        self.calls += 1
        if self.calls >= self._next:
            self._next = self.calls + self._period if self._period else 2 ** self.calls.bit_length()
            # A signature that did not turn up in the last round is no longer waited for.
            self._known, self._done = self._done or self._known, set()
            self._closes = self.calls + _WINDOW

    def is_due(self, history: CheckHistory) -> bool:
        is_in_round = self.calls <= self._closes and history not in self._done
        return is_in_round or history.is_owed or not history.calls

    def take(self, history: CheckHistory) -> None:
        """Note that the signature with this `history` has had its turn in this round."""
        self._done.add(history)
        history.calls += 1

    def affords(self, history: CheckHistory) -> bool:
        is_unjudged = history.excess is None and history.runs <= _MOST_RETRIES
        if self._period or is_unjudged or history.is_owed:
            return True
        is_quick = history.cost < _QUICK_SECONDS * (_START_UP if history.runs == 1 else 1)
        return is_quick or self._spent + history.cost < _MOST_SHARE * self.calls * history.seconds

    def charge(self, history: CheckHistory, seconds: float) -> None:
        self._spent += seconds if history.runs else 0
        history.cost, history.runs = seconds, history.runs + 1
