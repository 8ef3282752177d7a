"""Which arrays of a block to save for its backward pass, and where its forward pass ends."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Collection, Iterable

from bf16lower_passes.analysis.memory import Work
from bf16lower_passes.analysis.memory.steps import (
    COSTLY,
    Array,
    Listing,
    ScheduledOp,
    blank_arrays,
    is_table,
)
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.walks import is_ranking, walk
from bf16lower_passes.rewrites.copies import is_repeatable

# What to save of a forward pass: *anchors*, from which cheap ops rebuild all the rest.


class Anchors:
    """Sorts the arrays of a block. One of under `small` bytes is not worth any work.

    Attributes:
        fixed: those that are never computed again: they come from outside, are small, or must not
            be. A ranking must not, since the last bit of its input can change it.
        free: those that cheap ops compute from outside and small arrays, like a weight's cast.
        anchors: the results of costly ops, and what is smaller than the anchors behind it.
    """

    def __init__(
        self, program: Program, listing: Listing, small: float, varying: Collection[Array] = ()
    ) -> None:
        """`varying` come from outside, and yet must be saved, as a loop's carries must."""
        self.small, self.position = small, {step: n for n, step in enumerate(listing.steps)}
        self.fixed: set[Array] = set()
        self.free: set[Array] = set()
        self.anchors: set[Array] = set(varying)
        uses = Counter(array for step in listing.steps for array in set(step.inputs))
        behind: dict[Array, frozenset[Array]] = {array: frozenset([array]) for array in varying}
        alone: dict[Array, int] = {}  # The bytes of the anchors that only lead to this array.
        for step in listing.steps:
            self.fixed.update(array for array in step.inputs if array.maker is None)
            is_fixed = _must_not_repeat(program, step)
            sources = [behind[array] for array in step.inputs if array in behind]
            joined = sources[0].union(*sources[1:]) if sources else frozenset()
            held = sum(alone.get(array, 0) for array in set(step.inputs) if uses[array] == 1)
            is_joint = all(len(joined) > len(each) for each in sources)
            held = max(held, sum(array.size for array in joined) // 2 if is_joint else 0)
            for array in step.outputs:
                if is_fixed or array.size < small:
                    self.fixed.add(array)
                if array.size < small or is_table(step):
                    continue
                if is_fixed or step.kind == COSTLY or array.size < held:
                    self.anchors.add(array)
                    behind[array], alone[array] = frozenset([array]), array.size
                elif joined:
                    behind[array], alone[array] = joined, min(held, array.size)
                else:
                    self.free.add(array)

    def needed_for(self, arrays: Iterable[Array], given: Collection[Array]) -> list[Array]:
        """`arrays`, and all that they are computed from, back to those that are `given`."""

        def sources(array: Array) -> list[Array]:
            is_end = array in given or array in self.fixed or array in self.free
            return [] if is_end or array.maker is None else array.maker.inputs

        return walk(arrays, sources)

    def cheapest_first(self, saved: Iterable[Array], given: set[Array], work: Work) -> list[Array]:
        """By the time that it takes to compute a byte of each from the others, which are `given`.

        Among about equal ones the earliest comes first, since it is held the longest.
        """

        def rank(array: Array) -> tuple[int, int]:
            assert array.maker is not None
            before = self.needed_for(array.maker.inputs, given)
            makers = {a.maker for a in before if a not in given and a not in self.fixed}
            time = sum(work.time(s.node) for s in (array.maker, *makers) if s and s.node)
            return (int(time / max(array.size, 1)) ** 2).bit_length(), self.position[array.maker]

        return sorted((array for array in saved if array not in self.fixed), key=rank)


def _must_not_repeat(program: Program, step: ScheduledOp) -> bool:
    node = step.node
    assert node is not None
    return is_table(step) or is_ranking(node) or not is_repeatable(program, node)


# Where a block turns from a forward pass to a backward one, and what it saves across the turn.
#
# No op's name is read. A turn is where the most is alive, and a step may have several, as when it
# takes the gradients of a few batches one after the other.

_SMALLEST_BYTES = 256
_SHORT_LIFE = 2  # In costly steps. What dies so soon is a layer's work in hand, and is not saved.
_LOWEST_HUMP = 0.1  # Of the highest.


class Tape(Anchors):
    """A block's arrays, sorted further.

    Attributes:
        tails: the steps that lead to no costly one, like an optimizer's. XLA runs those early.
        blank: what cheap ops make of positions and numbers. XLA stores that only for a loop.
        turns: the positions of the last steps of forward passes.
        lap: for each step, how many turns come before it.
        forward: the arrays that are made on the way up to a turn.
        saved: those of them that are read after it.
    """

    def __init__(self, program: Program, listing: Listing, peak: int) -> None:
        costly = sum(step.kind == COSTLY for step in listing.steps)
        super().__init__(program, listing, max(peak / 256 / (costly + 16), _SMALLEST_BYTES))
        self.listing, steps = listing, listing.steps
        self.tails = _tails(steps)
        self.blank = self.free & blank_arrays(steps)
        uses = [(a, step) for step in steps for a in step.inputs if self._is_activation(a)]
        clock = list(itertools.accumulate(step.kind == COSTLY for step in steps))
        lasting = (
            (array, step)
            for array, step in uses
            if step not in self.tails
            and clock[self.position[step]] - clock[self.made_at(array)] > _SHORT_LIFE
        )
        humps = _humps(self._alive(lasting))
        self.turns = turns = [turn for _, turn in humps]
        self.lap = {step: bisect.bisect_left(turns, n) for n, step in enumerate(steps)}
        self._rising = [n for start, turn in humps for n in range(start, turn + 1)]
        self.forward = {array for n in self._rising for array in steps[n].outputs}
        self.forward.difference_update(listing.results)
        late = (a for a, step in uses if a in self.forward and self.is_late(a, step))
        self.saved = list(dict.fromkeys(late))
        self._early = [
            (a, step) for a, step in uses if not self.is_late(a, step) and step not in self.tails
        ]
        self._widths = self._alive(self._early)

    def is_late(self, array: Array, reader: ScheduledOp) -> bool:
        return array.maker is not None and self.lap[array.maker] < self.lap[reader]

    def made_at(self, array: Array) -> int:
        return self.position[array.maker] if array.maker else -1

    def kept_with(self, cuts: set[Array]) -> list[Array]:
        """The least to save, so that no costly op runs again. These count as anchors too."""
        given = self.anchors | cuts
        return [array for array in self.needed_for(self.saved, given) if array in given]

    @property
    def typical_cut(self) -> int:
        widths = sorted(self._widths[n] for n in self._rising if self._widths[n])
        return widths[len(widths) // 8] if widths else 1

    def cuts(self, stretches: int) -> set[Array]:
        """What crosses the narrowest places between that many stretches, which save about alike."""
        sizes = [0] * len(self.listing.steps)
        for array in self.kept_with(set()):
            sizes[self.made_at(array)] += array.size
        saved = list(itertools.accumulate(sizes[n] for n in self._rising))
        places = []
        for number in range(1, stretches) if saved else ():
            ideal, reach = saved[-1] * number / stretches, saved[-1] / stretches / 2
            near = range(*(bisect.bisect(saved, ideal + sign * reach) for sign in (-1, 1)))
            ranked = [(self._widths[self._rising[n]], abs(saved[n] - ideal), n) for n in near]
            places += [self._rising[min(ranked)[-1]]] if ranked else []
        return {
            array
            for array, step in self._early
            if bisect.bisect_left(places, self.made_at(array))
            < bisect.bisect_left(places, self.position[step])
        }

    def _is_activation(self, array: Array) -> bool:
        return array.maker is not None and array.size >= self.small and array not in self.free

    def _alive(self, uses: Iterable[tuple[Array, ScheduledOp]]) -> list[int]:
        """For each step, the bytes that are held from it to the next, for these uses."""
        changes = [0] * len(self.listing.steps)
        for array, last in dict(uses).items():
            changes[self.made_at(array)] += array.size
            changes[self.position[last]] -= array.size
        return list(itertools.accumulate(changes))


def _tails(steps: list[ScheduledOp]) -> set[ScheduledOp]:
    leading: set[ScheduledOp | None] = set()
    for step in reversed(steps):
        if step.kind == COSTLY or step in leading:
            leading.add(step)
            leading.update(array.maker for array in step.inputs)
    return set(steps).difference(leading)


def _humps(alive: list[int]) -> list[tuple[int, int]]:
    """The start and the top of each rise that is later undone, at least by half."""
    least, humps = _LOWEST_HUMP * max(alive, default=0), []
    start, top, floor = 0, 0, 0
    for at, height in enumerate(alive):
        rise = alive[top] - floor
        if height >= alive[top]:
            top = at
        elif (rise > least and height <= floor + rise / 2) or height < floor:
            humps += [(start, top)] if rise > least else []
            start, top, floor = at + 1, at, height
    return humps
