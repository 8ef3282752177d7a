"""Find the cheapest form in which a kernel can be given a region's masks and bias.

The logits are a function of a few booleans, such as "the key is no padding". Their truth table
tells the form, however the program spells it.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from bf16lower_passes.ir.semantics import comparison_direction
from bf16lower_passes.rewrites.tiling.loop import Grid
from bf16lower_passes.rewrites.tiling.recipe import Part
from bf16lower_passes.transforms.attention.fused.evaluation import (
    Arrays,
    Evaluation,
    MaskPatterns,
    NotComputable,
    needed_for,
)
from bf16lower_passes.transforms.attention.fused.logits import (
    HIDDEN_BY,
    Logits,
    Mismatch,
    has_only_score_axes,
    known_early,
    varying_axes,
)

_MOST_ATOMS = 6


@dataclass(frozen=True)
class Masking:
    """The fields of a kernel's `Call` that have these names, and the part that each side is."""

    form: Literal["", "segments", "mask", "bias"]
    window: int | None = None
    fully_masked_row: Literal["zeros", "mean", "absorbed_by_bias"] = "zeros"
    sides: tuple[tuple[Any, Part], ...] = ()  # For segments.
    axes: frozenset[int] = frozenset()  # Those of the scores along which any side varies.


class _Atom(NamedTuple):
    """One of the booleans. An "edge" varies along the queries or the keys, but not both."""

    kind: Literal["window", "edge", "ids", "square"]
    part: Part
    values: tuple[Any, Any] = (False, True)  # For a window and for ids, the last means "seen".
    window: int | None = None
    ids: tuple[Part, ...] = ()  # Of the queries and of the keys.


class _Row(NamedTuple):
    level: float  # The logit, for a score of zero.
    is_scored: bool


def masking_of(
    logits: Logits,
    grid: Grid,
    patterns: MaskPatterns,
    highest_fill: float,
    needs_bias: bool,
    grouped: set[int],
) -> Masking:
    """`grouped` are the axes along which queries share their keys. Raises `Mismatch`."""
    from bf16lower_kernels.attention.masking import ABSORBING, NEAR

    atoms = _Atoms(logits, grid, patterns)
    table = None if needs_bias else atoms.truth_table()
    axes = atoms.varying[logits.part]
    rows = set(table.values()) if table else set()
    levels = sorted({row.level for row in rows})
    hidden = {row for row in rows if row.level < HIDDEN_BY}
    is_binary = table and all(b - a > NEAR for a, b in itertools.pairwise(levels))
    adds_masks = not is_binary or any(row.is_scored for row in hidden)
    if adds_masks and highest_fill > ABSORBING:  # A row could then have some scores and not others.
        raise Mismatch("it adds to its scores, and masks them with a value that is not far lower")
    if not table or not is_binary:
        return Masking("bias", fully_masked_row="absorbed_by_bias", axes=axes)
    dense = Masking(
        "mask", fully_masked_row="absorbed_by_bias" if adds_masks else "mean", axes=axes
    )
    seen = [bits for bits, row in table.items() if row not in hidden]
    if len(seen) != 1:
        return dense
    pairs = list(zip(atoms.found, seen[0], strict=True))
    if any(a.kind == "square" or (a.kind != "edge" and not bit) for a, bit in pairs):
        return dense
    window = min((atom.window for atom in atoms.found if atom.window), default=None)
    sides = [("open" if bit else "shut", atom.part) for atom, bit in pairs if atom.kind == "edge"]
    ids = {atom.ids for atom in atoms.found if atom.ids}
    sides += [side for pair in ids for side in zip(("query ids", "key ids"), pair, strict=True)]
    if not sides:
        return Masking("", window)
    (level, is_scored), *others = hidden
    if others or len(ids) > 1 or (is_scored and level > ABSORBING) or axes & grouped:
        return dense
    fully_masked_row: Any = (
        "zeros" if level == -math.inf else "absorbed_by_bias" if is_scored else "mean"
    )
    return Masking("segments", window, fully_masked_row, tuple(sides), axes)


class _Atoms:
    def __init__(self, logits: Logits, grid: Grid, patterns: MaskPatterns) -> None:
        self._logits, self._grid, self._patterns = logits, grid, patterns
        self.varying = varying_axes(logits.recipe, logits.scores)
        self._early = known_early(logits.recipe)
        self._below: dict[Part, list[_Atom] | None] = {logits.scores: []}
        self._constants: Arrays = {}
        self.found: list[_Atom] = []

    def truth_table(self) -> dict[tuple[int, ...], _Row] | None:
        """None if the logits depend on more than a few booleans."""
        logits = self._logits
        if (found := self._of(logits.part)) is None:
            return None
        self.found = list({atom.part: atom for atom in found}.values())
        if len(self.found) > _MOST_ATOMS:
            return None
        evaluation = Evaluation(dict.fromkeys(range(len(self._grid.shape)), 1), {}, is_ideal=True)
        table = {}
        for bits in itertools.product((0, 1), repeat=len(self.found)):
            numbers = {a.part: a.values[bit] for a, bit in zip(self.found, bits, strict=True)}
            numbers |= {logits.scores: 0, **self._constants}
            given = {
                part: np.full([1] * len(part.axes), x, np.float64 if part.value.is_float else None)
                for part, x in numbers.items()
            }
            try:
                arrays = evaluation.run(needed_for(logits.recipe, [logits.part], given), given)
            except NotComputable:
                return None
            is_scored = all(arrays[part].item() == opens for part, opens in logits.gates)
            table[bits] = _Row(arrays[logits.part].item(), is_scored)
        return None if any(math.isnan(row.level) for row in table.values()) else table

    def _of(self, part: Part) -> list[_Atom] | None:
        if part not in self._below:
            self._below[part] = self._search(part) if has_only_score_axes(part) else None
        return self._below[part]

    def _search(self, part: Part) -> list[_Atom] | None:
        how, is_boolean = self._logits.recipe[part], part.value.dtype == "i1"
        if part in self._early and (pattern := self._patterns.of(self._logits.recipe, part)):
            if pattern.window is None:
                self._constants[part] = np.asarray(pattern.seen)
                return []
            return [_Atom("window", part, (pattern.hidden, pattern.seen), pattern.window)]
        if is_boolean and len(self._lengths(part)) < 2:
            return [_Atom("edge", part)]
        if how is not None and (atom := self._ids(part)):
            return [atom]
        below = [self._of(each) for each in how.inputs] if how and how.inputs else [None]
        if None not in below:
            return [atom for atoms in below for atom in atoms or ()]
        return [_Atom("square", part)] if is_boolean else None

    def _ids(self, part: Part) -> _Atom | None:
        """If `part` asks whether a query and a key have the same id."""
        how = self._logits.recipe[part]
        if how is None or how.node.name != "compare":
            return None
        way = comparison_direction(how.node)
        by_axis = {self._lengths(each): each for each in how.inputs}
        wanted = [frozenset({axis}) for axis in (self._grid.queries, self._grid.keys)]
        if by_axis.keys() != set(wanted) or way not in ("EQ", "NE"):
            return None
        values = (way == "NE", way == "EQ")
        return _Atom("ids", part, values, ids=tuple(by_axis[each] for each in wanted))

    def _lengths(self, part: Part) -> frozenset[int]:
        return self.varying[part] & {self._grid.queries, self._grid.keys}
