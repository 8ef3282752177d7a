"""Hold a channels-first model's activations channels last, from one convolution to the next.

The new order spreads from the convolutions through every op that can take it. Transposes are left
only where it stops, such as at an argument or where an image is flattened.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from jaxlib.mlir import ir

from bf16lower_kernels.convolution.geometry import ImageAxes
from bf16lower_passes.analysis.host_memory import host_values
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir.geometry import axes_of, geometry_of, set_axes
from bf16lower_passes.ir.nodes import Node, Place, Value
from bf16lower_passes.ir.op_table import BITWISE, BRANCHES, ELEMENTWISE, POOLING, Role
from bf16lower_passes.ir.reductions import can_regroup
from bf16lower_passes.ir.walks import walk

Order = tuple[int, ...]  # For each axis of the array as it is held, which it was.

_WINDOW = ("window_dimensions", "window_strides", "base_dilations", "window_dilations")
# Ops whose arrays all number their axes alike, and the attributes with an entry for each axis.
_ALIGNED = {
    **dict.fromkeys([*BITWISE, "reduce_precision", "concatenate", "reverse"], ()),
    "slice": ("start_indices", "limit_indices", "strides"),
    "pad": ("edge_padding_low", "edge_padding_high", "interior_padding"),
    "dynamic_slice": ("slice_sizes",),
    "dynamic_update_slice": (),
    "reduce_window": _WINDOW,
    "select_and_scatter": _WINDOW,
}
_LINKS = BRANCHES | {"while", "optimization_barrier"}


@exact(Rewrite.CHANNELS_LAST)
def move_channels_last(program: Program, convolutions: Sequence[Node]) -> None:
    seeds = [seed for node in convolutions for seed in _channels(node)]
    if seeds:
        plan = _Plan(program, convolutions)
        walk(seeds, lambda seed: plan.spread(*seed))
        plan.apply()


def _channels(node: Node) -> Iterator[tuple[Value, range]]:
    """A convolution's activations whose channels are not last, and where those are."""
    geometry = geometry_of(node)
    for value, axes in ((node.inputs[0], geometry.images), (node.output, geometry.result)):
        is_moved = value.shape[axes.inner] > 1 and math.prod(value.shape[axes.inner + 1 :]) > 1
        if is_moved and not geometry.is_weight_gradient:
            yield value, range(axes.inner, axes.inner + 1)


def _order(value: Value, channels: range = range(0)) -> Order:
    return (*(axis for axis in range(len(value.shape)) if axis not in channels), *channels)


class _Plan:
    """The order in which each value is to be held, and in which each op is to read its arrays."""

    def __init__(self, program: Program, convolutions: Sequence[Node]) -> None:
        self._program, self._convolutions = program, set(convolutions)
        self._on_host = program.analysis(host_values)
        self._held: dict[Value, Order] = {}
        self._read: dict[Node, Order] = {}

    def spread(self, value: Value, channels: range) -> Iterator[tuple[Value, range]]:
        """Have the ops around `value` take it with its `channels` last. Yields where that leads."""
        order = _order(value, channels)
        for node in filter(self._is_open, (value.producer, *value.users)):
            is_result = node is value.producer
            if _is_aligned(node) and _keeps_windows(node, order) and node not in self._read:
                self._read[node] = order
                self._held.update(dict.fromkeys(node.outputs, order))
                arrays = (each for each in (*node.inputs, *node.outputs) if each.shape)
                yield from ((each, channels) for each in arrays)
            elif node.name == "reshape" and node not in self._read:
                other = node.inputs[0] if is_result else node.output
                if there := _same_channels(value, channels, other):
                    orders = {value: order, other: _order(other, there)}
                    self._read[node], self._held[node.output] = (
                        orders[node.inputs[0]],
                        orders[node.output],
                    )
                    yield other, there
            elif self._takes_any_order(node) and is_result:
                self._held.setdefault(value, order)
                if node.name == "broadcast_in_dim":
                    yield from _before_broadcast(node, channels)
            elif node.name == "broadcast_in_dim":  # As in upsampling, or a loop's stack.
                first = node.attribute("broadcast_dimensions")[channels.start]
                yield node.output, range(first, min(first + len(channels), len(node.output.shape)))

    def _is_open(self, node: Node) -> bool:
        values = (*node.inputs, *node.outputs)
        is_plain = all(each.is_static and each not in self._on_host for each in values)
        return is_plain and node.attribute("sdy.sharding") is None

    def _takes_any_order(self, node: Node) -> bool:
        is_reduction = node.name == "reduce" and can_regroup(node)
        is_known = is_reduction or node.name == "broadcast_in_dim" or node in self._convolutions
        return is_known and self._is_open(node)

    def apply(self) -> None:
        program, held = self._program, self._held
        touched = {node for value in held for node in (value.producer, *value.users)}
        program.in_order()
        nodes = sorted(touched.union(self._read), key=lambda node: node.order)
        for value, order in held.items():
            program.set_shape(value, tuple(value.shape[axis] for axis in order))
        copies: dict[tuple[Value, Order], Value] = {}
        adapting = dict.fromkeys(filter(self._takes_any_order, nodes))
        for node in itertools.filterfalse(adapting.__contains__, nodes):
            for index, value in enumerate(node.inputs):
                has = held.get(value) or _order(value)
                wanted = self._read.get(node, _order(value)) if value.shape else ()
                if has != wanted:
                    if (value, wanted) not in copies:
                        turn = [has.index(axis) for axis in wanted]
                        copies[value, wanted] = program.transpose(Place.after(value), value, turn)
                    program.set_input(node, index, copies[value, wanted])
            if node in self._read and node.name in _ALIGNED and node.role is not Role.LINK:
                _renumber(program, node, self._read[node])
        # All are read first: adapting a reduction gives its users a value that is not in `held`.
        orders = [[held.get(v) or _order(v) for v in (*n.inputs, n.output)] for n in adapting]
        for node, own in zip(adapting, orders, strict=True):
            _adapt(program, node, own)


def _is_aligned(node: Node) -> bool:
    if node.role is Role.LINK:
        return node.name in _LINKS
    is_known = node.role in ELEMENTWISE or node.role in (Role.COMPARE, Role.BUFFER)
    # A branch's index, a window's start value and a slice's corner are scalars.
    return (is_known or node.name in _ALIGNED) and bool(node.outputs)


def _keeps_windows(node: Node, order: Order) -> bool:
    """Whether a pooling op gives the same in `order`. The first of tied elements wins, so the axes
    of its window must not change places."""
    if node.name not in POOLING or (node.name == "reduce_window" and can_regroup(node)):
        return True
    window = node.attribute("window_dimensions") or [1] * len(order)
    spread = [axis for axis in order if window[axis] > 1]
    return spread == sorted(spread)


def _before_broadcast(node: Node, channels: range) -> Iterator[tuple[Value, range]]:
    """A broadcast's source and where it has the result's `channels`, if it is an image."""
    source, places = node.inputs[0], list(node.attribute("broadcast_dimensions"))
    if channels.start in places:
        first = places.index(channels.start)
        if math.prod(source.shape[first + len(channels) :]) > 1 and source.shape[first] > 1:
            yield source, range(first, first + len(channels))


def _same_channels(value: Value, channels: range, other: Value) -> range:
    """The axes of `other`, a reshape of `value`, that hold just the `channels`, if any do."""
    before = list(itertools.accumulate(other.shape, lambda a, b: a * b, initial=1))
    start, stop = (math.prod(value.shape[:end]) for end in (channels.start, channels.stop))
    if start not in before or stop not in before:
        return range(0)
    return range(len(before) - 1 - before[::-1].index(start), before.index(stop))


def _renumber(program: Program, node: Node, order: Order) -> None:
    """Make an aligned op's attributes and indices fit the new order of its arrays."""
    for name in _ALIGNED[node.name]:
        if (entries := node.attribute(name)) is not None:
            program.set_attribute(node, name, [entries[a] for a in order])
    if (padding := node.attribute("padding")) is not None:
        rows = np.array(padding)[list(order)]
        program.set_attribute(node, "padding", ir.DenseElementsAttr.get(rows))
    if node.name == "concatenate":
        program.set_attribute(node, "dimension", order.index(node.attribute("dimension").value))
    elif node.name == "reverse":
        axes = [order.index(axis) for axis in node.attribute("dimensions")]
        program.set_attribute(node, "dimensions", axes)
    elif node.name.startswith("dynamic_"):
        corner = node.inputs[-len(order) :]
        for index, axis in enumerate(order, len(node.inputs) - len(order)):
            program.set_input(node, index, corner[axis])


def _adapt(program: Program, node: Node, orders: list[Order]) -> None:
    """Make a convolution, broadcast or reduction take its arrays in the orders that they have."""
    source, result = orders[0], orders[-1]
    if node.name == "convolution":
        axes = (
            ImageAxes(
                order.index(old.outer), order.index(old.inner), (*map(order.index, old.spatial),)
            )
            for old, order in zip(axes_of(node), orders, strict=True)
        )
        set_axes(program, node, *axes)
    elif node.name == "broadcast_in_dim":
        places = node.attribute("broadcast_dimensions")
        moved = [result.index(places[axis]) for axis in source]
        program.set_attribute(node, "broadcast_dimensions", moved)
    else:
        reduced = list(node.attribute("dimensions"))
        moved = sorted(map(source.index, reduced))
        program.set_attribute(node, "dimensions", moved)
        kept = [axis for axis in source if axis not in reduced]
        turn = [kept.index(sorted(kept)[axis]) for axis in result]
        if turn != sorted(turn):
            value = node.output
            program.set_shape(value, tuple(node.inputs[0].shape[source.index(a)] for a in kept))
            program.interpose(value, lambda place: program.transpose(place, value, turn))
