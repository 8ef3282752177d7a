"""How wrong a result is, in figures and in words."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class Finding(NamedTuple):
    """One way in which a result may be wrong."""

    excess: float  # Its error as a multiple of what is allowed.
    name: str
    fault: str  # To follow the result's path in a sentence.


@dataclass(frozen=True)
class Verdict:
    """On one result."""

    path: str
    error: float  # Relative L2 error, or for integers the share that differs. inf if NaN is new.
    new_nans: int
    new_infinities: int
    findings: tuple[Finding, ...]  # The plainest first.

    @property
    def excess(self) -> float:
        return max((each.excess for each in self.findings), default=0.0)

    @property
    def is_wrong(self) -> bool:
        return self.excess > 1

    @property
    def is_spoiled(self) -> bool:
        return bool(self.new_nans or self.new_infinities)

    @property
    def fault(self) -> str:
        return next(each.fault for each in self.findings if each.excess > 1)


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0


def percent(share: float) -> str:
    if share == math.inf:
        return "infinitely far"
    return f"{share:,.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
