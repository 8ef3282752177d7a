"""What to save of a forward pass: *anchors*, from which cheap ops rebuild all the rest."""

from collections import Counter
from collections.abc import Collection, Iterable

from bf16lower_passes.analysis.memory import Work
from bf16lower_passes.analysis.memory.steps import (
    COSTLY,
    Array,
    Listing,
    ScheduledOp,
    is_table,
)
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.walks import is_ranking, walk
from bf16lower_passes.rewrites.copies import is_repeatable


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
