"""Rewrites that make the rows of the logits independent, so that they can be cut into tiles."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir.axes import axes_of, lookup_of
from bf16lower_passes.ir.graph import combiner
from bf16lower_passes.ir.nodes import Node, Place, Value, tensor
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.semantics import comparison_direction, splat_value
from bf16lower_passes.ir.walks import origin, walk
from bf16lower_passes.rewrites.tiling.rows import Tiling
from bf16lower_passes.rewrites.tiling.splitting import Split, copy_step, splits

# Rewrite `logits[arange(n), labels]`, and its gradient, as a lookup in each row.
#
# That is what `take_along_axis` writes. Its rows are a batching axis, which can be cut into tiles.


@exact(Rewrite.ROW_LOOKUPS)
def batch_by_rows(program: Program, node: Node) -> bool:
    """Rewrite a gather or a scatter of single elements, if some of its indices only count rows."""
    is_gather = node.name == "gather"
    table, indices = node.inputs[:2]
    rank, last, joined = len(table.shape), len(indices.shape) - 1, indices.producer
    name = "dimension_numbers" if is_gather else "scatter_dimension_numbers"
    numbers = lookup_of(node)
    if not (
        numbers.collapsed == numbers.indexed == list(range(rank))
        and numbers.index_vector == last
        and joined.name == "concatenate"
        and joined.attribute("dimension").value == last
        and [column.shape[last] for column in joined.inputs] == [1] * rank
    ):
        return False
    batching: dict[int, int] = {}  # From an axis of the table to one of the indices.
    for axis, column in enumerate(joined.inputs[:-1]):
        at = _counted_axis(program, column)
        is_free = at not in (last, *batching.values())
        if at is not None and is_free and column.shape[at] == table.shape[axis]:
            batching[axis] = at
    if not batching:
        return False
    rest = [axis for axis in range(rank) if axis not in batching]
    columns = program.concatenate(Place.before(node), [joined.inputs[axis] for axis in rest], last)
    program.set_input(node, 1, columns)
    kind = stablehlo.GatherDimensionNumbers if is_gather else stablehlo.ScatterDimensionNumbers
    batched = kind.get([], rest, list(batching), list(batching.values()), rest, last)
    program.set_attribute(node, name, batched)
    for promise in ("indices_are_sorted", "unique_indices"):
        program.remove_attribute(node, promise)
    program.erase_unused([indices])
    return True


def _counted_axis(program: Program, value: Value) -> int | None:
    """The axis along which `value` is 0, 1, 2 and so on, if that is all it is."""
    views = []
    while (node := value.producer).name != "iota":
        if node.name in ("broadcast_in_dim", "reshape"):
            views.append(node)
        elif not (_wraps_negatives(program, node) or _is_wide_cast(node)):
            return None
        value = node.inputs[-1]
    at: int = node.attribute("iota_dimension").value
    size = value.shape[at]
    for view in reversed(views):
        axes = axes_of(view)
        if axes is None or (label := axes.inputs[0][at]) is None:
            return None
        at = axes.result.index(label)
        if view.output.shape[at] != size:
            return None
    return at if value.dtype in ("i32", "i64") else None


def _is_wide_cast(node: Node) -> bool:
    return node.role is Role.CAST and node.output.dtype in ("i32", "i64")


def _wraps_negatives(program: Program, node: Node) -> bool:
    """Whether `node` is `where(i < 0, ..., i)`, which leaves a count as it is."""
    if node.name != "select" or (test := node.inputs[0].producer).name != "compare":
        return False
    direction = comparison_direction(test)
    is_zero = program.scalars.known.get(test.inputs[1]) == 0
    return direction == "LT" and is_zero and test.inputs[0] is node.inputs[2]


# Move a slice of the logits' rows, as in `logits[:, :-1]`, to after the loss.
#
# No tile can hold an op that shifts or shortens the axis that is cut. So the ops between that slice
# and the pad of its gradient run on all rows, and the rows that were sliced off are masked wherever
# rows are combined.

_SLICINGS = ("slice", "dynamic_slice", "dynamic_update_slice", "concatenate")
_PAD_EDGES = ("edge_padding_low", "edge_padding_high")


@exact(Rewrite.SLICED_ROWS)
def slice_rows_last(program: Program, members: Sequence[Node], logits: Value, axis: int) -> Value:
    """Returns what now stands for `logits`. That is itself, if `members` do not slice `axis`."""
    tiling = Tiling.along(members, logits, axis, _splits_with_shifts)
    offsets = tiling and _offsets(tiling, logits)
    if not (tiling and offsets):
        return logits
    rows, exits, length = _Rows(program, logits, axis), tiling.exits(), logits.shape[axis]
    whole: dict[Value, Value] = {}
    for node, split in tiling.splits.items():
        made = rows.extended(node, split, offsets[node], [whole.get(v) for v in node.inputs])
        for value, extended in zip(node.outputs, made, strict=True):
            whole[value] = result = extended
            if value in exits:
                if split.output is not None and value.shape[split.output] < length:
                    span = offsets[node], value.shape[split.output]
                    result = program.slice(Place.before(node), extended, split.output, *span)
                program.replace(value, result, [u for u in value.users if u not in tiling.splits])
    for node in reversed(tiling.splits):
        program.erase(node)
    return whole[logits]


@exact(Rewrite.SLICED_ROWS)
def spell_as_slices(program: Program, region: Iterable[Node]) -> bool:
    """Turn `dynamic_slice` at a constant place, `split`, and their gradients into slices and pads.
    Returns whether there were any."""
    known, version = program.scalars.known, program.version
    for node in sorted((each for each in region if each.name in _SLICINGS), key=program.rank):
        if node.name == "slice" and not node.output.users:
            program.erase(node)
        elif found := _constant_offset(node, known):
            (value, axis, start), place, unread = found, Place.before(node), list(node.inputs)
            spare = node.output.shape[axis] - value.shape[axis]
            if spare < 0:
                made = program.slice(place, value, axis, start, node.output.shape[axis])
            else:
                zero = program.zeros(place, (), value.dtype)
                made = program.pad(place, value, zero, axis, start, spare - start)
            program.replace_op(node, made)
            program.erase_unused(unread)
    return program.version > version


def _constant_offset(node: Node, known: Mapping[Value, float]) -> tuple[Value, int, int] | None:
    """If `node` only crops one array along one axis, or puts it among zeros: that array, the axis,
    and where the shorter of the two begins."""
    if node.name == "concatenate":
        axis = node.attribute("dimension").value
        given = [at for at, value in enumerate(node.inputs) if known.get(value) != 0]
        start = sum(value.shape[axis] for value in node.inputs[: given[0]]) if given else 0
        return (node.inputs[given[0]], axis, start) if len(given) == 1 else None
    if node.name == "dynamic_slice":
        value, *corner = node.inputs
    elif node.name == "dynamic_update_slice" and known.get(node.inputs[0]) == 0:
        _, value, *corner = node.inputs
    else:
        return None
    spares = [abs(a - b) for a, b in zip(value.shape, node.output.shape, strict=True)]
    axes = [axis for axis, spare in enumerate(spares) if spare]
    if len(axes) != 1 or (index := known.get(corner[axes[0]])) is None:
        return None
    return value, axes[0], int(min(max(index, 0), spares[axes[0]]))


def _splits_with_shifts(node: Node) -> list[Split]:
    """Also along the axes of which a slice or a pad keeps the spacing."""
    if node.name not in ("slice", "pad") or not all(v.is_static for v in node.inputs):
        return splits(node)
    is_slice = node.name == "slice"
    gaps = [n - is_slice for n in node.attribute("strides" if is_slice else "interior_padding")]
    others = (None,) * (len(node.inputs) - 1)
    return [Split((axis, *others), axis) for axis, gap in enumerate(gaps) if not gap]


def _shift(node: Node, axis: int | None) -> int:
    """The row of its input at which the result of `node` begins."""
    if node.name == "slice":
        return int(node.attribute("start_indices")[axis])
    return -int(node.attribute("edge_padding_low")[axis]) if node.name == "pad" else 0


def _offsets(tiling: Tiling, logits: Value) -> dict[Node, int] | None:
    """The row of the logits at which each op's result begins, if all agree and some are sliced."""
    chosen, exits, offsets = tiling.splits, set(tiling.exits()), {logits.producer: 0}
    length = logits.shape[chosen[logits.producer].output or 0]

    def neighbours(node: Node) -> list[Node]:
        start = offsets[node] - _shift(node, chosen[node].output)
        found = {value.producer: start for value in node.inputs if value.producer in chosen}
        for user in (user for value in node.outputs for user in value.users if user in chosen):
            found[user] = offsets[node] + _shift(user, chosen[user].output)
        for other, offset in found.items():
            offsets.setdefault(other, offset)
        return list(found)

    def fits(node: Node) -> bool:
        split, start = chosen[node], offsets[node] - _shift(node, chosen[node].output)
        cut = zip(node.inputs, split.inputs, strict=True)
        spans = [(start, value.shape[axis]) for value, axis in cut if axis is not None]
        if split.output is not None:
            spans.append((offsets[node], node.output.shape[split.output]))
        # Rows beyond the logits' own are lost, so nothing may need all the rows of such a value.
        needs_all = split.output is None or not exits.isdisjoint(node.outputs)
        return (
            all(offsets.get(value.producer, start) == start for value in node.inputs)
            and not (needs_all and any(at < 0 or at + count > length for at, count in spans))
            # Then most of the added work is of use, and no small value becomes large.
            and all(2 * count > length for _, count in spans)
            and (node.name in ("slice", "pad") or len(set(spans)) == 1)
        )

    walk([logits.producer], neighbours)
    is_sliced = any(split not in splits(node) for node, split in chosen.items())
    return offsets if is_sliced and all(map(fits, chosen)) else None


class _Rows:
    """Builds ops on all rows of the logits. The rows outside a value's own span hold anything."""

    def __init__(self, program: Program, logits: Value, axis: int) -> None:
        self._program, self._length, self._size = program, logits.shape[axis], logits.size

    def extended(
        self, node: Node, split: Split, offset: int, known: Sequence[Value | None]
    ) -> list[Value]:
        """The results of `node` on all rows. `known` has the inputs that are so already."""
        program, place = self._program, Place.before(node)
        start, inputs = offset - _shift(node, split.output), []
        for value, whole, axis in zip(node.inputs, known, split.inputs, strict=True):
            if axis is not None and whole is None:
                zero = program.zeros(place, (), value.dtype)
                edges = start, self._length - start - value.shape[axis]
                whole = program.pad(place, value, zero, axis, *edges)
                if whole is not value and 2 * whole.size >= self._size:
                    whole = program.barrier(place, whole)  # Or the pad would join the region.
            if axis is not None and whole is not None and split.output is None:
                is_reduced = node.name == "reduce"
                neutral = node.inputs[1] if is_reduced else program.zeros(place, (), value.dtype)
                whole = self._masked(place, whole, axis, start, value.shape[axis], neutral)
            inputs.append(whole or value)
        shape = [self._length if a == split.output else n for a, n in enumerate(node.output.shape)]
        like = tensor(shape, node.output.dtype)
        copy = copy_step(program, place, node, inputs, node.output, like).producer
        if node.name not in ("slice", "pad") or (axis := split.output) is None:
            return copy.outputs
        edges_of = ("start_indices",) if node.name == "slice" else _PAD_EDGES
        for name in edges_of:
            self._set_entry(copy, name, axis, 0)
        if node.name == "slice":
            self._set_entry(copy, "limit_indices", axis, self._length)
            return copy.outputs
        count = node.inputs[0].shape[axis]
        return [self._masked(place, copy.output, axis, start, count, node.inputs[1])]

    def _set_entry(self, node: Node, name: str, axis: int, number: int) -> None:
        entries = [number if at == axis else n for at, n in enumerate(node.attribute(name))]
        self._program.set_attribute(node, name, entries)

    def _masked(
        self, place: Place, value: Value, axis: int, start: int, count: int, other: Value
    ) -> Value:
        """`value`, with the scalar `other` outside `count` rows from `start`."""
        if (start, count) == (0, self._length):
            return value
        program = self._program
        inside = program.splat(place, (count,), "i1", 1)
        outside = program.zeros(place, (), "i1")
        mask = program.pad(place, inside, outside, 0, start, self._length - start - count)
        choices = program.broadcast(place, mask, value.shape, [axis]), value
        return program.apply(
            place, "select", *choices, program.broadcast(place, other, value.shape)
        )


# Write the gradient of a label's lookup as a comparison, which XLA fuses with its neighbours.
#
# As a scatter it is a kernel of its own, so the f32 gradient of all logits is stored and read
# again.


@exact(Rewrite.ONE_HOT)
def scatter_as_one_hot(program: Program, node: Node) -> None:
    """Rewrite a scatter that adds one number to each row of zeros. Any other stays as it is."""
    table, indices, updates = node.inputs[:3]
    blank, (_, _, indexed, (of_table, of_indices), _) = origin(table).producer, lookup_of(node)
    batching = dict(zip(of_indices, of_table, strict=True))
    long = [axis for axis, size in enumerate(indices.shape) if size > 1]
    if not (
        combiner(node) == "add"
        and blank.role is Role.CONSTANT
        and splat_value(blank) == 0
        and len(indexed) == 1
        and indices.dtype in ("i32", "i64")
        and batching.keys() >= set(long)
        and updates.size == indices.size == table.size // table.shape[indexed[0]]
    ):
        return
    place = Place.before(node)

    def along_rows(value: Value) -> Value:
        flat = program.reshape(place, value, [indices.shape[axis] for axis in long])
        return program.broadcast(place, flat, table.shape, [batching[axis] for axis in long])

    row = [tensor([table.shape[indexed[0]]], indices.dtype)]
    counted = program.create(place, "iota", [], row, {"iota_dimension": 0}).output
    classes = program.broadcast(place, counted, table.shape, indexed)
    is_label = program.equal(place, classes, along_rows(indices))
    program.replace_op(node, program.apply(place, "select", is_label, along_rows(updates), table))
