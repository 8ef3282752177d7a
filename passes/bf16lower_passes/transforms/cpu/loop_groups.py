"""Find the ops of a block that one loop over rows can compute. A row is a value's last axis.

Each value has a *level*, which rises at every op that no loop can hold. So the ops of one level
wait for nothing but each other, and those that share an array or an op make one group. A later
group computes a value again where that reads no more bytes than storing it would.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto

from bf16lower_kernels.native import formula
from bf16lower_passes.analysis.memory import steps
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.graph import combiner
from bf16lower_passes.ir.nodes import METADATA, Block, Node, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.reductions import is_plain_sum, starts_at
from bf16lower_passes.ir.semantics import splat_value
from bf16lower_passes.ir.walks import walk
from bf16lower_passes.transforms.cpu.strided import Strided, axes_of

FEWEST_ELEMENTS = 2**15
_FEWEST_ROWS, _FEWEST_COLUMNS = 16, 16
_MOST_OPS, _MOST_ARRAYS = 96, 8  # Behind one value, and read for it.
_MOST_GROUPED = 24  # Arrays that one loop reads or writes.
_FUSED_BY_XLA = (steps.CHEAP, steps.DEAR, steps.VIEW)

Space = tuple[int, int]  # Rows and columns.


class Kind(Enum):
    FULL = auto()  # An elementwise op on whole rows.
    ROW = auto()  # A row's sum or maximum, or an op on such numbers.
    COLUMN_SUM = auto()


@dataclass(frozen=True)
class Member:
    """An op that a loop can hold."""

    kind: Kind
    space: Space
    level: int
    inputs: tuple[Strided, ...]  # Each has the shape of whole rows, or of one number for each.


@dataclass(frozen=True)
class Group:
    """`computed` is in order, and has the `stored` values and what they are computed from."""

    space: Space
    level: int
    computed: list[Value]
    stored: set[Value]


def space_of(shape: tuple[int, ...]) -> Space | None:
    """None if it is too small, or too narrow, for a loop of ours."""
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    is_large = min(shape, default=0) > 0 and rows * columns >= FEWEST_ELEMENTS
    return (
        (rows, columns)
        if is_large and rows >= _FEWEST_ROWS and columns >= _FEWEST_COLUMNS
        else None
    )


class Grouping:
    """Of one block, before any edit."""

    def __init__(self, program: Program, block: Block) -> None:
        self.members: dict[Value, Member] = {}
        self._levels: dict[Value, int] = defaultdict(int)
        self._views: dict[Value, Strided] = {}
        self._loaded: set[Value] = set()  # A member reads these as arrays.
        for node in program.ops_of(block):
            self._add(program, node)
        self._stored = {value for value in self.members if self._must_be_stored(value)}
        self._store_what_is_dear()

    def groups(self) -> list[Group]:
        """The later come first."""
        by_level: defaultdict[tuple[int, Space], list[tuple[set[Value], set[Value]]]] = defaultdict(
            list
        )
        for value in (value for value in self.members if value in self._stored):
            member, stored = self.members[value], {value}
            touched = self._touched_by(value)
            found = by_level[member.level, member.space]
            for other in [other for other in found if not other[1].isdisjoint(touched)]:
                found.remove(other)
                stored, touched = stored | other[0], touched | other[1]
            found.append((stored, touched))
        order = {value: number for number, value in enumerate(self.members)}
        return [
            Group(space, level, sorted(self._computed_for(stored), key=order.__getitem__), stored)
            for (level, space), found in sorted(by_level.items(), reverse=True)
            for stored, touched in found
            if len(stored) + len(touched.difference(self.members)) <= _MOST_GROUPED
        ]

    def is_held(self, value: Value) -> bool:
        """Whether it is in memory even if no loop of ours reads it."""
        node = value.producer
        is_made_whole = node.role is Role.ARGUMENT or steps.kind_of(node) not in _FUSED_BY_XLA
        return is_made_whole or value in self._stored or self._is_read_whole(value)

    def is_inline(self, view: Strided, user: Member, level: int) -> bool:
        """Whether a loop of that level computes an input of `user`, and does not read it."""
        member = self.members.get(view.base)
        if member is None or not _lines_up(view, member, user.space):
            return False
        return member.level == level or (member.kind is Kind.FULL and view.base not in self._stored)

    def _add(self, program: Program, node: Node) -> None:
        results, read = steps.results_of(program, node), steps.read_by(program, node)
        is_plain = len(results) == 1 and not node.links and node.attribute(METADATA) is None
        is_plain = is_plain and all(value.is_static and value.size for value in (*read, *results))
        has_one_array = len(read) == 1 or node.name == "reduce"
        if is_plain and has_one_array and (view := self.view_of(read[0]).through(node)):
            self._views[node.output] = view
        elif is_plain and (member := self._as_member(node)):
            self.members[node.output] = member
            self._levels[node.output] = member.level
            self._loaded.update(v.base for v in member.inputs if not self._fits(v, member.space))
        else:
            level = max((self._levels[self.view_of(value).base] + 1 for value in read), default=0)
            self._levels.update(dict.fromkeys(results, level))

    def view_of(self, value: Value) -> Strided:
        return self._views.get(value) or Strided.whole(value)

    def _fits(self, view: Strided, space: Space) -> bool:
        return view.base in self.members and _lines_up(view, self.members[view.base], space)

    def _as_member(self, node: Node) -> Member | None:
        views = [self.view_of(value) for value in node.inputs]
        if node.name == "reduce":
            kind, space, views = self._kind_of_reduction(node), space_of(views[0].shape), views[:1]
        elif not _is_elementwise(node):
            return None
        elif of_rows := [
            m
            for v in views
            if v.is_whole and (m := self.members.get(v.base)) and m.kind is Kind.ROW
        ]:
            kind, space = Kind.ROW, max(of_rows, key=lambda member: member.level).space
            views = [
                Strided(v.base, (*v.shape, space[1]), (*v.strides, 0), v.offset) for v in views
            ]
        else:
            kind, space = Kind.FULL, space_of(node.output.shape)
        if kind is None or space is None or any(v.shape and v.strides[-1] > 1 for v in views):
            return None
        levels = [
            self._levels[view.base] + (view.base in self.members and not self._fits(view, space))
            for view in views
        ]
        level = max(levels)
        is_inline = (self._fits(v, space) and self.members[v.base].level == level for v in views)
        if kind is Kind.ROW and node.name != "reduce" and not any(is_inline):
            return None
        return Member(kind, space, level, tuple(views))

    def _kind_of_reduction(self, node: Node) -> Kind | None:
        shape = node.inputs[0].shape
        if len(node.inputs) != 2 or node.output.dtype != "f32" or len(shape) < 2:
            return None
        long = [axis for axis, size in enumerate(shape) if size > 1]
        summed = [axis for axis in long if axis in node.attribute("dimensions")]
        if summed == [len(shape) - 1]:
            return Kind.ROW if is_plain_sum(node) or self._is_plain_maximum(node) else None
        is_inner = summed and summed == long[-1 - len(summed) : -1]
        return Kind.COLUMN_SUM if is_inner and is_plain_sum(node) else None

    def _is_plain_maximum(self, node: Node) -> bool:
        """XLA may compute the terms again to find the largest, and round them otherwise."""
        base = self.view_of(node.inputs[0]).base
        views = walk(
            [base], lambda v: (u.output for u in v.users if u.role in (Role.LAYOUT, Role.CAST))
        )
        is_sought = any(user.name == "compare" for view in views for user in view.users)
        is_maximum = combiner(node) == "maximum" and starts_at(node, -math.inf)
        return is_maximum and not (is_sought and base in self.members)

    def _must_be_stored(self, value: Value) -> bool:
        return (
            self.members[value].kind is not Kind.FULL
            or value in self._loaded
            or self._is_read_whole(value)
        )

    def _is_read_whole(self, value: Value) -> bool:
        """By an op that XLA does not fuse it into."""
        return any(
            self.view_of(view).is_whole
            and view.dtype == value.dtype
            and self._needs_array(user, value)
            for view, user in self._readers(value)
        )

    def _needs_array(self, user: Node, value: Value) -> bool:
        if user.block is not value.block or user.role is Role.LINK or not user.outputs:
            return True
        return steps.kind_of(user) not in _FUSED_BY_XLA and user.output not in self.members

    def inline_inputs(self, value: Value, level: int) -> list[Value]:
        member = self.members[value]
        return [view.base for view in member.inputs if self.is_inline(view, member, level)]

    def _computed_for(self, stored: set[Value]) -> set[Value]:
        level = self.members[next(iter(stored))].level
        return set(walk(stored, lambda value: self.inline_inputs(value, level)))

    def _touched_by(self, stored: Value) -> set[Value]:
        """The values of its level that it is computed from, and the large arrays that it reads."""
        computed, level = self._computed_for({stored}), self.members[stored].level
        read = {v.base for each in computed for v in self.members[each].inputs if _is_large(v)}
        return {each for each in computed if self.members[each].level == level} | (read - computed)

    def _store_what_is_dear(self) -> None:
        """Store each value that its own level computes, if a later reader would find it dear."""
        first: dict[Value, float] = defaultdict(lambda: math.inf)  # The level that first needs it.
        for value, member in reversed(self.members.items()):
            first[value] = member.level if value in self._stored else first[value]
            for base in (v.base for v in member.inputs if self._fits(v, member.space)):
                first[base] = min(first[base], first[value])
        arrays: dict[Value, set[Value]] = {}
        ops: dict[Value, int] = {}
        for value, member in self.members.items():
            inline = self.inline_inputs(value, -1)
            read = {view.base for view in member.inputs if _is_large(view)}.difference(inline)
            arrays[value] = read.union(*(arrays[base] for base in inline))
            ops[value] = 1 + max((ops[base] for base in inline), default=0)
            is_dear = sum(min(each.bytes, 4 * value.size) for each in arrays[value]) > value.bytes
            is_long = ops[value] > _MOST_OPS or len(arrays[value]) > _MOST_ARRAYS
            later = (
                not u.outputs or first[u.output] > member.level for _, u in self._readers(value)
            )
            if (is_dear and first[value] == member.level and any(later)) or (
                is_long and first[value] < math.inf
            ):
                self._stored.add(value)

    def _readers(self, value: Value) -> list[tuple[Value, Node]]:
        """Each op that reads it, with the view that it does so through."""
        views = walk([value], lambda v: (user.output for user in v.users if self.is_view(user)))
        return [(view, user) for view in views for user in view.users if not self.is_view(user)]

    def is_view(self, node: Node) -> bool:
        return bool(node.outputs) and node.output in self._views


def _lines_up(view: Strided, member: Member, space: Space) -> bool:
    """Whether each row of `view` is that same row of `member`."""
    if member.space != space or member.kind is Kind.COLUMN_SUM or not view.shape:
        return False
    if member.kind is Kind.FULL:
        return view.is_whole and view.shape[-1] == space[1]
    return view.strides[-1] == 0 and view.rows == axes_of([space[0]], [1]) and not view.offset


def _is_large(view: Strided) -> bool:
    """Whether it reads about as many elements as it has."""
    node = view.base.producer
    is_free = node.role is Role.IOTA or (
        node.role is Role.CONSTANT and splat_value(node) is not None
    )
    return bool(view.shape) and not is_free and all(stride for _, stride in view.axes)


def _is_elementwise(node: Node) -> bool:
    dtypes = [value.dtype for value in (*node.inputs, node.output)]
    if not node.inputs or not formula.DTYPES.issuperset(dtypes):
        return False
    if node.name == "compare":
        return dtypes[0] != "i1" and "TOTALORDER" not in str(node.attribute("compare_type"))
    if node.name in formula.BOOLEAN_OPS:
        return dtypes[0] == "i1"
    is_float = node.inputs[0].is_float and node.name in formula.FLOAT_OPS
    is_select = node.name == "select" and node.inputs[0].shape == node.output.shape
    return is_float or is_select or (node.name == "convert" and node.output.is_float)
