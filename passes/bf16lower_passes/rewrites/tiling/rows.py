"""Cut ops along one axis, so that they can run together in one loop, each just once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.graph import combiner
from bf16lower_passes.ir.nodes import Block, Node, Place, Value, tensor
from bf16lower_passes.ir.op_table import HALF, Role
from bf16lower_passes.ir.shardings import CONSTRAINTS, Axes, Dims, Mesh, on_each_device
from bf16lower_passes.ir.walks import walk
from bf16lower_passes.rewrites.tiling.loop import Grid, TileLoop
from bf16lower_passes.rewrites.tiling.recipe import Instruction, Part, Recipe
from bf16lower_passes.rewrites.tiling.splitting import (
    Split,
    copy_step,
    cut_axes,
    follow_cut,
    splits,
)

ALIGNED = 128  # A matmul's kernels want its axes to be multiples of this.


@dataclass(frozen=True)
class Tiling:
    """A way to split every op of a region along one axis of the region's values."""

    splits: dict[Node, Split]  # In program order.
    units: int  # Into how many equal slices every cut axis can be divided.

    @classmethod
    def along(
        cls,
        members: Sequence[Node],
        value: Value,
        axis: int,
        options: Callable[[Node], list[Split]] | None = None,
    ) -> Tiling | None:
        """The one way to split all of `members` that cuts `value` along `axis`, if there is one.

        `options` gives the ways to split an op, in place of those that the table of axes allows.
        """
        inside = set(members)
        chosen = follow_cut(
            inside, (value, axis), options or splits, lambda v: v.producer in inside
        )
        agree = len(chosen) == len(inside) and all(
            axis is not None and axis == chosen[value.producer].output
            for node, split in chosen.items()
            for value, axis in zip(node.inputs, split.inputs, strict=True)
            if value.producer in inside
        )
        if not agree:
            return None
        sizes = (v.shape[axis] for node in members for v, axis in cut_axes(node, chosen[node]))
        return cls({node: chosen[node] for node in members}, math.gcd(*sizes))

    def apply(
        self,
        program: Program,
        step: int,
        followers: Sequence[Node] = (),
        onto: Sequence[Value] = (),
    ) -> list[Value]:
        """Take `step` units at a time, and return what stands for the exits.

        `followers` depend on the ops, and so go after the loop. For `onto`, see `TileLoop.build`.
        """
        *_, last = self.splits
        place, recipe = Place.before(last), self._recipe()
        results = [_part(value, self.splits[value.producer].output) for value in self.exits()]
        grid = Grid((self.units,), 0, 0, {0: step}, is_in_units=True)
        totals = TileLoop(program, recipe, results, grid).build(place, onto)
        self.replace_exits(program, place, totals, followers)
        return totals

    def step_for(self, share: float, multiple: int = 1) -> int:
        """How many units are about that share of the whole, if possible with none left over."""
        multiple = multiple if share * self.units >= multiple else 1
        least = max(1, math.ceil(share * self.units / multiple - 1e-9)) * multiple
        fitting = (step for step in range(least, 2 * least, multiple) if self.units % step == 0)
        return min(next(fitting, least), self.units)

    def _recipe(self) -> Recipe:
        recipe: Recipe = {}
        for node, split in self.splits.items():
            inputs = tuple(map(_part, node.inputs, split.inputs))
            for part in inputs:
                recipe.setdefault(part, None)
            combined = frozenset([0] if split.output is None else [])
            for value in node.outputs:
                recipe[_part(value, split.output)] = Instruction(node, inputs, combined)
        return recipe

    def exits(self) -> list[Value]:
        """The results that other ops read."""
        return [
            value
            for node in self.splits
            for value in node.outputs
            if any(user not in self.splits for user in value.users)
        ]

    def replace_exits(
        self, program: Program, place: Place, totals: Sequence[Value], followers: Sequence[Node]
    ) -> None:
        """Erase the ops, now that `totals`, which come just before the last, hold their results."""
        *_, last = self.splits
        for value, total in zip(self.exits(), totals, strict=True):
            outside = [user for user in value.users if user not in self.splits]
            program.replace(value, program.convert(place, total, value.dtype), outside)
        for node in followers:
            program.move_before(node, last)
        for node in reversed(self.splits):
            program.erase(node)

    def joining_op(self, value: Value) -> str:
        """What takes a slice's part into the whole of `value`."""
        node = value.producer
        if self.splits[node].output is not None:
            return "dynamic_update_slice"
        return (combiner(node) if node.name == "reduce" else None) or "add"


def _part(value: Value, cut: int | None) -> Part:
    return Part(value, tuple(0 if axis == cut else None for axis in range(len(value.shape))))


def run_on_each_device(
    program: Program, rows: Tiling, followers: Sequence[Node], mesh: Mesh, axes: Axes
) -> dict[Node, Node]:
    """Give each device along `axes` its share of `rows`. Returns the copy of each op."""
    *_, last = rows.splits
    place, count, exits = Place.before(last), mesh.count(axes), rows.exits()
    copies: dict[Node, Node] = {}

    def dims(rank: int, cut: int | None) -> Dims:
        return tuple(axes if axis == cut else () for axis in range(rank))

    entries = list(
        dict.fromkeys(
            (value, axis)
            for node, split in rows.splits.items()
            for value, axis in zip(node.inputs, split.inputs, strict=True)
            if value.producer not in rows.splits
        )
    )
    results = []
    for value in exits:
        if (axis := rows.splits[value.producer].output) is not None:
            results.append((value.shape, value.dtype, dims(len(value.shape), axis)))
        else:  # Each device's part is a row of a table, which the compiler adds up.
            dtype = "f32" if value.dtype in HALF else value.dtype
            results.append(((count, *value.shape), dtype, dims(len(value.shape) + 1, 0)))

    def build(inside: Place, shards: list[Value]) -> list[Value]:
        parts = dict(zip(entries, shards, strict=True))
        for node, split in rows.splits.items():
            made = inputs = [parts[cut] for cut in zip(node.inputs, split.inputs, strict=True)]
            if node.name not in CONSTRAINTS:
                shape = mesh.local(node.output.shape, dims(len(node.output.shape), split.output))
                is_partial = node.role is Role.CONTRACTION and split.output is None
                dtype = "f32" if is_partial and node.output.dtype in HALF else node.output.dtype
                shard = copy_step(program, inside, node, inputs, node.output, tensor(shape, dtype))
                copy = copies[node] = shard.producer
                program.remove_attribute(copy, "sdy.sharding")
                made = copy.outputs
            parts.update(zip(((value, split.output) for value in node.outputs), made, strict=True))
        shards = [parts[value, rows.splits[value.producer].output] for value in exits]
        return [
            program.reshape(inside, program.convert(inside, shard, dtype), mesh.local(shape, cut))
            for shard, (shape, dtype, cut) in zip(shards, results, strict=True)
        ]

    inputs = [(value, dims(len(value.shape), axis)) for value, axis in entries]
    totals = on_each_device(program, place, mesh, inputs, results, build)
    for index, value in enumerate(exits):
        if rows.splits[value.producer].output is None:
            totals[index] = _join_rows(program, place, totals[index], value, rows.joining_op(value))
    rows.replace_exits(program, place, totals, followers)
    return copies


def _join_rows(program: Program, place: Place, table: Value, like: Value, joining: str) -> Value:
    if joining == "add":
        start = program.zeros(place, (), table.dtype)
    else:
        start = program.convert(place, like.producer.inputs[1], table.dtype)
    total = program.reduce(place, table, start, 0, joining)
    program.inherit_id(total.producer, like.producer)
    return total


# Find the ops to tile together, so that a large value and its like never exist whole.


def large_region(large: Value) -> set[Node]:
    """The ops that write or read `large`, or anything about as large that is joined to them."""

    def sharing_a_large_value(node: Node) -> list[Node]:
        return [
            other
            for value in (*node.inputs, *node.outputs)
            if 2 * value.size >= large.size
            and value.producer.block is node.block
            and (value.producer.name == "scatter" or splits(value.producer))
            for other in (value.producer, *value.users)
        ]

    return set(walk([large.producer], sharing_a_large_value))


def with_ops_between(
    program: Program, block: Block, region: set[Node]
) -> tuple[list[Node], list[Node]]:
    """The region with every op on a path from it back into it, and the other ops before its end
    that depend on it."""
    ops = program.ops_of(block)
    ops = ops[: max(index for index, node in enumerate(ops) if node in region) + 1]
    reached, readers = set(region), {}
    for node in ops:
        if node in reached:
            readers[node] = set(program.ops_reading(node))
            reached |= readers[node]
    members = set(region)
    for node in reversed(readers):
        if not members.isdisjoint(readers[node]):
            members.add(node)
    return [node for node in readers if node in members], [n for n in readers if n not in members]
