"""List the ops that compute a tile of some results, back to the arrays that are only read."""

import graphlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Mark, Node, Place, Value, tensor
from bf16lower_passes.ir.op_table import HALF, Role
from bf16lower_passes.ir.semantics import splat_value
from bf16lower_passes.ir.walks import walk
from bf16lower_passes.rewrites.tiling import splitting
from bf16lower_passes.rewrites.tiling.region import Cut, Region


@dataclass(frozen=True)
class Part:
    """A tile of a value. Each of its axes is whole (None), or is cut like an axis of the scores."""

    value: Value
    axes: tuple[int | None, ...]

    @classmethod
    def whole(cls, value: Value) -> "Part":
        return cls(value, (None,) * len(value.shape))


@dataclass(frozen=True)
class Instruction:
    """An op, on tiles."""

    node: Node
    inputs: tuple[Part, ...]
    combined: frozenset[int]  # The axes of the scores along which it adds up, or takes a maximum.


@dataclass(frozen=True)
class Window:
    """Where a tile is: for each cut axis of the scores, its start and its size."""

    starts: Mapping[int, Value]
    sizes: Mapping[int, int]
    units: Sequence[int] | None = None  # If they count such shares of each axis, and not elements.

    def shape(self, part: Part) -> tuple[int, ...]:
        return tuple(
            size
            if axis is None or axis not in self.sizes
            else self.sizes[axis] * self._unit(axis, size)
            for axis, size in zip(part.axes, part.value.shape, strict=True)
        )

    def corner(self, program: Program, place: Place, part: Part) -> list[Value]:
        corner = [program.integer(place, 0)] * len(part.axes)
        for at, axis in enumerate(part.axes):
            if axis is not None and axis in self.starts:
                corner[at] = self.starts[axis]
                if (unit := self._unit(axis, part.value.shape[at])) > 1:
                    scale = program.integer(place, unit)
                    corner[at] = program.apply(place, "multiply", corner[at], scale)
        return corner

    def _unit(self, axis: int, size: int) -> int:
        return size // self.units[axis] if self.units else 1


# Each part comes after its inputs. One with no instruction is read from its array.
Recipe = dict[Part, Instruction | None]


def member_part(value: Value, cuts: Mapping[int, Cut]) -> Part:
    node = value.producer
    at = {cut[node].output: axis for axis, cut in cuts.items() if node in cut}
    return Part(value, tuple(map(at.get, range(len(value.shape)))))


def plan(
    program: Program,
    region: Region,
    cuts: Mapping[int, Cut],
    results: Iterable[Part],
    is_wanted: Callable[[Part], bool],
) -> Recipe:
    """Members are computed again. So is a mask or the like that `is_wanted`, to save memory."""
    results = list(results)
    found: Recipe = {}

    def visit(part: Part) -> tuple[Part, ...]:
        value, node = part.value, part.value.producer
        if node in region.members and (value in region.inner or part in results):
            chosen = {axis: cut[node] for axis, cut in cuts.items() if node in cut}
            found[part] = _instruction(splitting.Step(node, tuple(node.inputs)), chosen)
        elif value in region.derived or is_wanted(part) or _is_constant(program, value):
            found[part] = source_instruction(program, part, value in region.derived)
        else:
            found[part] = None
        return _inputs(found[part])

    walk(results, visit)
    order = list(
        graphlib.TopologicalSorter({p: _inputs(i) for p, i in found.items()}).static_order()
    )
    # A random mask takes fewer bytes than the bits that it is drawn from.
    held: dict[Part, frozenset[Value]] = {}
    for part in order:
        value = part.value
        held[part] = frozenset().union(*(held[each] for each in _inputs(found[part])))
        is_optional = value.producer not in region.members and value not in region.derived
        if is_optional and sum(each.bytes for each in held[part]) > value.bytes:
            found[part] = None
        if found[part] is None:
            is_held = is_wanted(part) and value.producer.role is not Role.CONSTANT
            held[part] = frozenset([value] if is_held else [])
    needed = set(walk(results, lambda part: _inputs(found[part])))
    return {part: found[part] for part in order if part in needed}


def emit(
    program: Program, place: Place, recipe: Recipe, window: Window, read: Callable[[Part], Value]
) -> dict[Part, Value]:
    """Insert the recipe's ops for one tile."""
    tiles: dict[Part, Value] = {}
    copies: dict[tuple[Node, tuple[Part, ...]], Node] = {}
    for part, instruction in recipe.items():
        if instruction is None:
            tiles[part] = read(part)
            continue
        node, value, shape = instruction.node, part.value, window.shape(part)
        if node.name == "while" and (twin := copies.get((node, instruction.inputs))):
            tiles[part] = twin.links[node.links.index(value.producer)].outputs[2]
            continue
        is_partial = node.role is Role.CONTRACTION and instruction.combined and value.dtype in HALF
        like = tensor(shape, "f32" if is_partial and _is_result(part, recipe) else value.dtype)
        inputs = [tiles[each] for each in instruction.inputs]
        tile = splitting.copy_step(program, place, node, inputs, value, like)
        if node.name == "while" and node.role is not Role.LINK:
            copies[node, instruction.inputs] = splitting.owner_of(program, tile.producer)
        elif node.role is Role.CONTRACTION and window.sizes:
            program.mark(tile.producer, Mark.TILED)
        elif node.role is Role.IOTA:
            axis = part.axes[node.attribute("iota_dimension").value]
            if axis is not None and axis in window.starts:
                tile = _iota_from(program, place, tile, window.starts[axis])
        tiles[part] = tile
    return tiles


def _is_result(part: Part, recipe: Recipe) -> bool:
    return not any(part in _inputs(instruction) for instruction in recipe.values())


def _iota_from(program: Program, place: Place, iota: Value, start: Value) -> Value:
    """Counts in integers, since a float format may not hold `start`."""
    dtype = iota.dtype
    program.set_dtype(iota, "i32")
    counted = program.apply(place, "add", iota, program.broadcast(place, start, iota.shape))
    return program.convert(place, counted, dtype)


def _inputs(instruction: Instruction | None) -> tuple[Part, ...]:
    return instruction.inputs if instruction else ()


def _instruction(step: splitting.Step, chosen: Mapping[int, splitting.Split]) -> Instruction:
    parts = []
    for index, value in enumerate(step.inputs):
        at = {split.inputs[index]: axis for axis, split in chosen.items()}
        parts.append(Part(value, tuple(map(at.get, range(len(value.shape))))))
    combined = frozenset(axis for axis, split in chosen.items() if split.output is None)
    return Instruction(step.node, tuple(parts), combined)


def source_instruction(program: Program, part: Part, is_derived: bool) -> Instruction | None:
    """How to compute `part` from tiles of its inputs. None if it can only be read."""
    node = part.value.producer
    if node.role is Role.CONSTANT and splat_value(node) is not None:
        return Instruction(node, (), frozenset())
    step = splitting.step_of(program, part.value)
    if step is None or (_is_costly(node) and not is_derived):
        return None
    by_axis = {s.output: s for s in splitting.source_splits(step, part.value)}
    cut = {axis: at for at, axis in enumerate(part.axes) if axis is not None}
    if not by_axis.keys() >= set(cut.values()):
        return None
    return _instruction(step, {axis: by_axis[at] for axis, at in cut.items()})


def _is_costly(node: Node) -> bool:
    return node.role is Role.CONTRACTION or node.name == "reduce"


def _is_constant(program: Program, value: Value) -> bool:
    """Whether cheap ops compute `value` from constants and positions alone."""
    unknown: list[Value] = []

    def preceding(each: Value) -> tuple[Value, ...]:
        if unknown or each.producer.role is Role.CONSTANT:
            return ()
        step = None if _is_costly(each.producer) else splitting.step_of(program, each)
        if step is None:
            unknown.append(each)
        return step.inputs if step else ()

    walk([value], preceding)
    return not unknown
