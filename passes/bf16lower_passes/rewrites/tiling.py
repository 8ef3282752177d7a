"""Run a set of ops in a loop over slices, so that its large values never exist whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.graph import combiner
from bf16lower_passes.ir.marks import Mark
from bf16lower_passes.ir.nodes import Node, Place, Value, tensor
from bf16lower_passes.ir.op_table import HALF, Role
from bf16lower_passes.ir.walks import walk
from bf16lower_passes.rewrites.splitting import Split, copy_for_slice, splits


@dataclass(frozen=True)
class Tiling:
    """A way to split every op of a region along one axis of the region's values."""

    splits: dict[Node, Split]  # In program order.
    units: int  # Into how many equal slices every cut axis can be divided.

    @classmethod
    def along(
        cls, program: Program, members: Sequence[Node], value: Value, axis: int
    ) -> "Tiling | None":
        """The one way to split all of `members` that cuts `value` along `axis`, if there is one."""
        chosen: dict[Node, Split] = {}
        inside = set(members)

        def choose(cut: tuple[Value, int]) -> list[tuple[Value, int]]:
            further = []
            for node in inside.intersection((cut[0].producer, *cut[0].users)).difference(chosen):
                fitting = (split for split in splits(program, node) if cut in _cuts(node, split))
                if (split := next(fitting, None)) is not None:
                    chosen[node] = split
                    further += [each for each in _cuts(node, split) if each[0].producer in inside]
            return further

        walk([(value, axis)], choose)
        agree = len(chosen) == len(inside) and all(
            axis is not None and axis == chosen[value.producer].output
            for node, split in chosen.items()
            for value, axis in zip(node.inputs, split.inputs, strict=True)
            if value.producer in inside
        )
        if not agree:
            return None
        sizes = (v.shape[axis] for node in members for v, axis in _cuts(node, chosen[node]))
        return cls({node: chosen[node] for node in members}, math.gcd(*sizes))

    def apply(self, program: Program, step: int, followers: Sequence[Node]) -> None:
        """Take `step` units at a time. `followers` depend on the ops, and so go after the loop."""
        *_, last = self.splits
        place = Place.before(last)
        exits = self.exits()
        empty = [self._blank(program, place, value) for value in exits]
        trips, rest = divmod(self.units, step)
        inside, first, carries = counted_loop(program, place, trips * step, step, empty)
        held = [carry.outputs[1] for carry in carries]
        updated = self._add_slice(program, inside, first, step, dict(zip(exits, held, strict=True)))
        for carry, value in zip(carries, updated, strict=True):
            program.set_input(carry, 1, value)
        totals = [carry.outputs[2] for carry in carries]
        if rest:
            first = program.constant(place, np.int32(trips * step))
            totals = self._add_slice(
                program, place, first, rest, dict(zip(exits, totals, strict=True))
            )
        self.replace_exits(program, place, totals, followers)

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

    def _blank(self, program: Program, place: Place, value: Value) -> Value:
        joining = self.joining_op(value)
        if joining in ("add", "dynamic_update_slice"):
            is_half_sum = joining == "add" and value.dtype in HALF
            return program.zeros(place, value.shape, "f32" if is_half_sum else value.dtype)
        return program.broadcast(place, value.producer.inputs[1], value.shape)

    def _add_slice(
        self, program: Program, place: Place, first: Value, count: int, held: dict[Value, Value]
    ) -> list[Value]:
        """Compute `count` units from the `first` on, and add them to what is `held` so far."""
        zero = program.constant(place, np.int32(0))

        def corner(value: Value, axis: int) -> list[Value]:
            unit = program.constant(place, np.int32(value.shape[axis] // self.units))
            start = program.create(place, "multiply", [first, unit], [first.handle.type]).output
            return [start if each == axis else zero for each in range(len(value.shape))]

        def sliced(value: Value, axis: int) -> Value:
            shape = list(value.shape)
            shape[axis] = shape[axis] * count // self.units
            sizes = {"slice_sizes": ir.DenseI64ArrayAttr.get(shape)}
            operands, types = [value, *corner(value, axis)], [tensor(shape, value.dtype)]
            return program.create(place, "dynamic_slice", operands, types, sizes).output

        parts: dict[tuple[Value, int | None], Value] = {}
        for node, split in self.splits.items():
            cuts = list(zip(node.inputs, split.inputs, strict=True))
            for value, axis in cuts:
                if (value, axis) not in parts:
                    parts[value, axis] = value if axis is None else sliced(value, axis)
            inputs = [parts[cut] for cut in cuts]
            copy = copy_for_slice(program, place, node, split, inputs, (count, self.units))
            for whole, part in zip(node.outputs, copy.outputs, strict=True):
                parts[whole, split.output] = part
            if node.role is Role.CONTRACTION:
                program.mark(copy, Mark.TILED)
            program.inherit_id(copy, node)
        updated = []
        for value, total in held.items():
            axis = self.splits[value.producer].output
            operands = [total, program.convert(place, parts[value, axis], total.dtype)]
            name = self.joining_op(value)
            operands += [] if axis is None else corner(value, axis)
            updated.append(program.create(place, name, operands, [total.handle.type]).output)
        return updated


def _cuts(node: Node, split: Split) -> list[tuple[Value, int]]:
    axes = (*split.inputs, *[split.output] * len(node.outputs))
    pairs = zip((*node.inputs, *node.outputs), axes, strict=True)
    return [(value, axis) for value, axis in pairs if axis is not None]


def counted_loop(
    program: Program, place: Place, end: int, step: int, initial: Sequence[Value]
) -> tuple[Place, Value, list[Node]]:
    """Build an empty `while`; return its insertion point, induction variable and carries."""
    operands = [program.constant(place, np.int32(0)), *initial]
    types = [value.handle.type for value in operands]

    def number(value: int) -> ir.Value:
        return stablehlo.constant(ir.DenseElementsAttr.get(np.asarray(value, np.int32)))

    def condition(region: ir.Region) -> None:
        with ir.InsertionPoint(block := region.blocks.append(*types)):
            less = stablehlo.ComparisonDirectionAttr.get("LT")
            stablehlo.return_([stablehlo.compare(block.arguments[0], number(end), less)])

    def body(region: ir.Region) -> None:
        with ir.InsertionPoint(block := region.blocks.append(*types)):
            counter, *carried = block.arguments
            stablehlo.return_([stablehlo.add(counter, number(step)), *carried])

    with place.location:
        node = program.create(place, "while", operands, types, regions=[condition, body])
    return Place.before(node.regions[1].terminator), node.links[0].outputs[1], node.links[1:]
