"""Which devices a collective joins."""

import re
from dataclasses import dataclass

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.shardings import Mesh


@dataclass(frozen=True)
class Groups:
    """The equal groups of devices within which a collective runs, one to a row."""

    rows: tuple[tuple[int, ...], ...]
    of_partitions: bool = True  # Or else of replicas, as under the old `pmap`.

    @classmethod
    def of(cls, ids: np.ndarray, of_partitions: bool = True) -> "Groups":
        return cls(tuple(sorted(map(tuple, ids.tolist()))), of_partitions)

    @property
    def size(self) -> int:
        return len(self.rows[0])

    def neighbours(self, count: int) -> "Groups":
        """Each group, cut into runs of `count` devices."""
        return self.of(np.array(self.rows).reshape(-1, count), self.of_partitions)

    def across(self, count: int) -> "Groups":
        """The devices that have the same place in each of a group's runs of `count`."""
        runs = np.array(self.rows).reshape(len(self.rows), -1, count)
        return self.of(runs.swapaxes(1, 2).reshape(-1, self.size // count), self.of_partitions)

    def attributes(self, op_name: str) -> dict[str, ir.Attribute]:
        attributes = {"replica_groups": ir.DenseElementsAttr.get(np.array(self.rows, np.int64))}
        if self.of_partitions:
            channel = "#stablehlo.channel_handle<handle = 1, type = 1>"
            attributes["channel_handle"] = ir.Attribute.parse(channel)
            if op_name != "all_to_all":
                attributes["use_global_device_ids"] = ir.UnitAttr.get()
        return attributes


def device_counts(module: ir.Module) -> list[int]:
    """The numbers of replicas and of partitions."""
    attributes = module.operation.attributes
    names = ("mhlo.num_replicas", "mhlo.num_partitions")
    return [attributes[name].value if name in attributes else 1 for name in names]


class GroupReader:
    """Reads the groups of a module's collectives, in any of their spellings."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._replicas, self._partitions = device_counts(module)
        self._known: dict[tuple[ir.Attribute, bool], Groups | None] = {}

    def groups(self, node: Node) -> Groups | None:
        """None if they are unequal, or such that no one all-to-all can name them."""
        channel = node.attribute("channel_handle")
        has_channel = channel is not None and not re.search(r"handle = (0|-\d+)\b", str(channel))
        is_global = node.attribute("use_global_device_ids") is not None
        of_partitions = has_channel and (is_global or node.name == "all_to_all")
        if has_channel and node.name != "all_to_all":
            if is_global and self._replicas > 1 and self._partitions == 1:
                of_partitions = False
            elif (self._replicas if is_global else self._partitions) > 1:
                return None
        key = (node.attribute("replica_groups"), of_partitions)
        if key not in self._known:
            ids = self._ids(*key)
            self._known[key] = None
            if ids is not None and ids.ndim == 2 and (ids >= 0).all():
                self._known[key] = Groups.of(ids, of_partitions)
        return self._known[key]

    def _ids(self, attribute: ir.Attribute, of_partitions: bool) -> np.ndarray | None:
        if isinstance(attribute, ir.DenseElementsAttr):
            if 0 in attribute.type.shape:
                return np.arange(self._partitions if of_partitions else self._replicas)[None]
            return np.array(attribute).reshape(attribute.type.shape)
        by_axes = stablehlo.ReplicaGroupMeshAxesAttr(attribute)
        axes = [stablehlo.AxisRefAttr(axis) for axis in by_axes.axes]
        if any(axis.sub_axis_info is not None for axis in axes):
            return None
        try:
            return self._mesh(by_axes.mesh).groups(tuple(axis.name for axis in axes))
        except (KeyError, ValueError):  # The mesh is missing, or lacks these axes or devices.
            return None

    def _mesh(self, attribute: ir.Attribute) -> Mesh:
        if not stablehlo.MeshAttr.isinstance(attribute):
            return Mesh.of(attribute, self._module)
        mesh = stablehlo.MeshAttr(attribute)
        axes = [stablehlo.MeshAxisAttr(axis) for axis in mesh.axes]
        ids = () if mesh.device_ids is None else tuple(np.array(mesh.device_ids).ravel().tolist())
        return Mesh(tuple(a.name for a in axes), tuple(a.size for a in axes), ids, attribute)


def moves_between_devices(permute: Node) -> bool:
    pairs = permute.attribute("source_target_pairs")
    if 0 in pairs.type.shape:
        return False
    sources, targets = np.array(pairs).reshape(-1, 2).T
    return bool((sources != targets).any())
