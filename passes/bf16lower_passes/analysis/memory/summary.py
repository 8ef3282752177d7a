"""Boil the estimates of a program, before and after the passes, down to the report's record."""

from collections import defaultdict

from bf16lower_passes.analysis.memory.liveness import Liveness
from bf16lower_passes.analysis.memory.steps import Array
from bf16lower_passes.budgets import Budget
from bf16lower_passes.decisions import Source
from bf16lower_passes.footprint import Footprint, Held
from bf16lower_passes.ir import locations

_Sources = tuple[Source | None, Source | None]
_POINTS, _MOST_HELD, _MOST_PLACED = 120, 8, 400


def footprint(before: Liveness, after: Liveness, budget: Budget) -> Footprint:
    return Footprint(
        before.arguments,
        before.temporaries,
        after.arguments,
        after.temporaries,
        budget if isinstance(budget, int) else None,
        largest=_largest(after.alive_at_peak()),
        live_before=_curve(before),
        live=_curve(after),
    )


def _curve(liveness: Liveness) -> tuple[int, ...]:
    live = liveness.timeline(liveness.body).live
    count = min(len(live), _POINTS)
    return tuple(
        max(live[len(live) * n // count : len(live) * (n + 1) // count]) for n in range(count)
    )


def _largest(arrays: list[Array]) -> tuple[Held, ...]:
    groups: defaultdict[tuple[str, str, _Sources], list[Array]] = defaultdict(list)
    for array in sorted(arrays, key=lambda array: -array.size)[:_MOST_PLACED]:
        node = array.value.producer
        spelled = f"{array.value.dtype}[{','.join(map(str, array.value.shape))}]"
        groups[spelled, node.name, locations.sources_of(node.op.location)].append(array)
    found = []
    for (spelled, op, sources), members in groups.items():
        scopes = {locations.scope_of(array.value.producer.op.location) for array in members}
        scope, size = scopes.pop() if len(scopes) == 1 else "", sum(a.size for a in members)
        found.append(Held(spelled, len(members), size, op, scope, *sources))
    return tuple(sorted(found, key=lambda held: -held.bytes)[:_MOST_HELD])
