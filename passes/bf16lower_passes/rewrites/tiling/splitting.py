"""The ways in which an op can be computed one slice at a time."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from bf16lower_passes.ir.axes import ROWS, Labels, axes_of
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.reductions import can_regroup
from bf16lower_passes.ir.walks import walk


@dataclass(frozen=True)
class Split:
    """One way to compute an op a slice at a time."""

    inputs: tuple[int | None, ...]  # The axis of each input that is cut, or None if it is not.
    output: int | None  # The same for the results, or None if the slices' results combine.


def splits(node: Node) -> list[Split]:
    """The ways to tile `node`, one for each axis that can be cut, with the result's axes first."""
    is_static = all(value.dtype and value.is_static for value in (*node.inputs, *node.outputs))
    if not is_static or (axes := axes_of(node)) is None:
        return []
    labels = list(axes.result)
    if _combines_slices(node):
        labels += axes.inputs[0]

    def position(label: Hashable, of: Labels) -> int | None:
        return of.index(label) if label in of else None

    return [
        Split(tuple(position(label, each) for each in axes.inputs), position(label, axes.result))
        for label in dict.fromkeys(labels)
        if label not in (None, ROWS)
    ]


def _combines_slices(node: Node) -> bool:
    """Whether slices along an axis that `node` reduces give parts that combine to its result."""
    return can_regroup(node) if node.name == "reduce" else node.role is Role.CONTRACTION


def cut_axes(node: Node, split: Split) -> list[tuple[Value, int]]:
    """The inputs and results of `node` that `split` cuts, each with the axis that is cut."""
    axes = (*split.inputs, *[split.output] * len(node.outputs))
    pairs = zip((*node.inputs, *node.outputs), axes, strict=True)
    return [(value, axis) for value, axis in pairs if axis is not None]


def follow_cut(
    members: set[Node],
    start: tuple[Value, int],
    options: Callable[[Node], list[Split]],
    is_inside: Callable[[Value], bool],
) -> dict[Node, Split]:
    """The split of each member that cutting one value along one axis forces, through the values
    that are inside. The caller tests whether the splits agree."""
    chosen: dict[Node, Split] = {}

    def choose(cut: tuple[Value, int]) -> list[tuple[Value, int]]:
        further = []
        for node in members.intersection((cut[0].producer, *cut[0].users)).difference(chosen):
            if split := next((s for s in options(node) if cut in cut_axes(node, s)), None):
                chosen[node] = split
                further += [each for each in cut_axes(node, split) if is_inside(each[0])]
        return further

    walk([start], choose)
    return chosen
