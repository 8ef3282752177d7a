"""Shardy's meshes and shardings as plain values, and the ops that carry them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from bf16lower_passes.ir.builder import BuildBody, Builder
from bf16lower_passes.ir.nodes import Block, Node, Place, Value, tensor

Axes = tuple[str, ...]
Dims = tuple[Axes, ...]  # For each dimension, the mesh axes that split it, major to minor.
Shape = tuple[int, ...]

MANUAL = "sdy.manual_computation"
CONSTRAINTS = frozenset({"sdy.sharding_constraint", "sdy.reshard"})


@dataclass(frozen=True)
class Mesh:
    """A Shardy mesh: named axes over the devices."""

    names: Axes
    sizes: tuple[int, ...]
    device_ids: tuple[int, ...]  # Empty for 0, 1, 2, ...
    reference: ir.Attribute = field(compare=False)  # Its symbol, or itself.

    @classmethod
    def of(cls, reference: ir.Attribute, module: ir.Module, is_inlined: bool = False) -> "Mesh":
        """A mesh that `is_inlined` needs no symbol, and so serves in any module."""
        attribute = reference
        if isinstance(reference, ir.FlatSymbolRefAttr):
            attribute = ir.SymbolTable(module.operation)[reference.value].attributes["mesh"]
        mesh = sdy.MeshAttr(attribute)
        axes = [sdy.MeshAxisAttr(axis) for axis in mesh.axes]
        names, sizes = tuple(a.name for a in axes), tuple(a.size for a in axes)
        return cls(names, sizes, tuple(mesh.device_ids), attribute if is_inlined else reference)

    def count(self, axes: Iterable[str]) -> int:
        return math.prod(self.sizes[self.names.index(axis)] for axis in axes)

    def local(self, shape: Shape, dims: Dims) -> Shape:
        """The shape of one device's shard."""
        return tuple(-(-size // self.count(axes)) for size, axes in zip(shape, dims, strict=True))

    def groups(self, axes: Axes) -> np.ndarray:
        """A row for each set of devices that differ only along `axes`, in the order of `axes`."""
        ids = np.array(self.device_ids or range(math.prod(self.sizes))).reshape(self.sizes)
        minor = [self.names.index(axis) for axis in axes]
        major = [index for index in range(len(self.names)) if index not in minor]
        return ids.transpose(major + minor).reshape(-1, self.count(axes))

    def sharding(self, dims: Dims) -> ir.Attribute:
        closed = [
            sdy.DimensionShardingAttr.get([sdy.AxisRefAttr.get(axis) for axis in axes], True)
            for axes in dims
        ]
        return sdy.TensorShardingAttr.get(self.reference, closed)


def manual_computations(block: Block) -> list[Node]:
    owners = (outer.owner for outer in block.enclosing())
    return [owner for owner in owners if owner is not None and owner.name == MANUAL]


def manual_axes(node: Node) -> list[str]:
    axes = sdy.ManualAxesAttr(node.attribute("manual_axes"))
    return [str(axes[index]) for index in range(len(axes))]


def free_axes(mesh: Mesh, block: Block) -> Axes:
    """The axes along which the compiler, and not the program, shards the ops of `block`."""
    manual = {axis for node in manual_computations(block) for axis in manual_axes(node)}
    return tuple(axis for axis in mesh.names if axis not in manual)


def per_value(attribute: ir.Attribute) -> list[ir.Attribute]:
    return list(sdy.TensorShardingPerValueAttr(attribute).shardings)


def enclosing_mesh(block: Block, module: ir.Module) -> Mesh | None:
    for node in manual_computations(block):
        for name in ("in_shardings", "out_shardings"):
            for sharding in per_value(node.attribute(name)):
                return Mesh.of(sdy.TensorShardingAttr(sharding).mesh_or_ref, module)
    return None


def constrain(builder: Builder, place: Place, value: Value, mesh: Mesh, dims: Dims) -> Value:
    attributes = {"sharding": mesh.sharding(dims)}
    types = [value.handle.type]
    return builder.create(place, "sdy.sharding_constraint", [value], types, attributes).output


def on_each_device(
    builder: Builder,
    place: Place,
    mesh: Mesh,
    inputs: Sequence[tuple[Value, Dims]],
    results: Sequence[tuple[Shape, str, Dims]],
    build: BuildBody,
) -> list[Value]:
    """A `shard_map` over every free axis. `build` makes the shards of `results` from those of
    `inputs`, of which there is at least one."""

    def shardings(all_dims: Iterable[Dims]) -> ir.Attribute:
        return sdy.TensorShardingPerValueAttr.get([mesh.sharding(dims) for dims in all_dims])

    axes = [ir.StringAttr.get(axis) for axis in free_axes(mesh, place.block)]
    attributes = {
        "in_shardings": shardings(dims for _, dims in inputs),
        "out_shardings": shardings(dims for _, _, dims in results),
        "manual_axes": sdy.ManualAxesAttr.get(axes),
    }

    local = [tensor(mesh.local(value.shape, dims), value.dtype) for value, dims in inputs]
    types = [tensor(shape, dtype) for shape, dtype, _ in results]
    operands = [value for value, _ in inputs]
    return builder.create_with_bodies(place, MANUAL, operands, types, attributes, [(local, build)])
