"""Boil the estimates of a program, before and after the passes, down to the report's record."""

from collections import defaultdict

from bf16lower_passes.analysis.memory.liveness import Liveness
from bf16lower_passes.analysis.memory.sizes import whole_bytes
from bf16lower_passes.analysis.memory.steps import Array
from bf16lower_passes.budgets import Budget
from bf16lower_passes.decisions import Source
from bf16lower_passes.footprint import Footprint, Held
from bf16lower_passes.ir import locations

_Lines = tuple[Source | None, ...]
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
    groups: defaultdict[tuple[str, _Lines], list[Array]] = defaultdict(list)
    for array in sorted(arrays, key=lambda array: -array.size)[:_MOST_PLACED]:
        value = array.value
        spelled = f"{value.dtype}[{','.join(map(str, value.shape))}]"
        sources = locations.sources_of(value.producer.op.location)
        lines = tuple(at and Source(at.file, at.line) for at in sources)
        groups[
            f"shards of {spelled}" if array.size < whole_bytes(value) else spelled, lines
        ].append(array)
    found = []
    for (spelled, lines), members in groups.items():
        makers = [array.value.producer for array in members]
        scopes = {locations.scope_of(node.op.location) for node in makers}
        scope, size = scopes.pop() if len(scopes) == 1 else "", sum(a.size for a in members)
        found.append(Held(spelled, len(members), size, makers[0].name, scope, *lines))
    return tuple(sorted(found, key=lambda held: -held.bytes)[:_MOST_HELD])
