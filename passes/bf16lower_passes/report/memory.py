"""The report's section on memory, as lines of text and as HTML."""

from collections.abc import Sequence
from html import escape

from bf16lower_passes.budgets import byte_size
from bf16lower_passes.decisions import RECOMPUTED, Decision
from bf16lower_passes.footprint import Footprint, Held
from bf16lower_passes.report.summary import Totals, counted, percent

_WIDTH, _HEIGHT = 720, 160


def title(memory: Footprint) -> str:
    return f"Memory on one device{'' if memory.is_compiled else ', estimated'}"


def sizes(memory: Footprint) -> str:
    """Like "temporaries 3.5 GiB to 168.0 MiB, arguments 88.0 MiB"."""

    def change(before: int, after: int) -> str:
        return " to ".join(dict.fromkeys(map(byte_size, (before, after))))

    guess = "an estimated " * (
        memory.is_compiled and memory.temporaries_before != memory.temporaries
    )
    return (
        f"temporaries {guess}{change(memory.temporaries_before, memory.temporaries)}, "
        f"arguments and results {change(memory.arguments_before, memory.arguments)}"
    )


def remarks(memory: Footprint, decisions: Sequence[Decision]) -> list[str]:
    found = []
    if memory.budget is not None:
        count = "by the compiler's count" if memory.is_compiled else "by our estimate"
        found.append(
            f"{byte_size(memory.total)} {count}, of a budget of {byte_size(memory.budget)}"
        )
    if again := [each.flops for each in decisions if each.code == RECOMPUTED]:
        total = Totals.of(decisions).flops
        cost = f", for {percent(sum(again) / total)} more FLOPs" if total else ""
        found.append(f"recomputed: {counted(len(again), 'op')}{cost}")
    return found


def held(each: Held) -> str:
    return f"{byte_size(each.bytes)} in {each.label}, from {each.place or each.op}"


def render_section(memory: Footprint, decisions: Sequence[Decision]) -> str:
    lines = [sizes(memory), *remarks(memory, decisions)]
    parts = [
        f"<h2>{title(memory)}</h2>",
        *(f"<div>{escape(x)}</div>" for x in lines),
    ]
    if top := max((*memory.live_before, *memory.live), default=0):
        parts.append(_chart(memory, top))
    if memory.largest:
        rows = "".join(f"<li><code>{escape(held(each))}</code></li>" for each in memory.largest)
        parts.append(f"<div>Alive at the peak:</div><ul>{rows}</ul>")
    return "\n".join(parts)


def _chart(memory: Footprint, top: int) -> str:
    def area(live: Sequence[int], colour: str) -> str:
        points = [f"0,{_HEIGHT}"]
        for number, size in enumerate(live):
            height = _HEIGHT * (1 - size / top)
            points += (f"{_WIDTH * n / len(live):.0f},{height:.1f}" for n in (number, number + 1))
        return f'<polygon fill="{colour}" points="{" ".join(points)} {_WIDTH},{_HEIGHT}"/>'

    label = "Temporaries that are alive, from the start of a call to its end"
    return (
        f'<svg role="img" aria-label="{label}" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        f'style="width: 100%; max-width: {_WIDTH}px; margin-top: 8px; border: 1px solid #8884">'
        f"{area(memory.live_before, '#8885')}{area(memory.live, '#1a7f37cc')}</svg>"
        f'<div class="dim">{label}: grey as written, and green as lowered. '
        f"The top is {byte_size(top)}.</div>"
    )
