"""Along which mesh axes a value under `shard_map` is known to differ between devices.

Where that is in doubt the answer is "none": replicas that drew different noise would drift apart,
while shards that share their noise are still rounded without bias.
"""

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Block, Node, Value
from bf16lower_passes.ir.op_table import COLLECTIVES, MOVEMENT, Role
from bf16lower_passes.ir.replica_groups import GroupReader
from bf16lower_passes.ir.shardings import MANUAL, enclosing_mesh, manual_axes, per_value
from bf16lower_passes.ir.walks import results_of, solve, walk

Axes = frozenset[str]
_NONE: Axes = frozenset()
_REARRANGING = MOVEMENT - {Role.LINK}


class VaryingAxes:
    """Tells along which manual axes each value differs between devices."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._groups = GroupReader(program.module)
        self._varies: dict[Value, Axes] = {}
        # A ring of permutes can make values equal again, which no local rule can see.
        self._permuted: dict[Value, Axes] = {}
        self._in_shardings: dict[Node, list[ir.Attribute]] = {}
        self._group_axes: dict[tuple[ir.Attribute, Block], Axes | None] = {}
        caller = program.caller
        if caller is not None and caller.manual_axes:
            self._varies.update(
                zip(program.entries[0].body.arguments, caller.varying, strict=False)
            )
        nodes = program.in_order()
        if self._varies or any(node.name == MANUAL for node in nodes):
            solve(nodes, nodes, self._visit)

    def own_axes(self, value: Value) -> Axes:
        """The mesh axes along which `value` differs from device to device."""
        return self._varies.get(value, _NONE) - self._permuted.get(value, _NONE)

    def axes(self, value: Value) -> Axes:
        """The mesh axes along which `value` differs, or will be sent to be summed or gathered."""
        axes = self.own_axes(value)

        def copies(of: Value) -> list[Value]:
            moving = (u for u in of.users if u.name == "bitcast_convert" or u.role in _REARRANGING)
            return results_of(moving)

        for copy in walk([value], copies):
            for user in copy.users:
                if user.name in ("all_to_all", "all_gather", "all_reduce", "reduce_scatter"):
                    axes |= self._joined(user) or _NONE
        return axes

    def _visit(self, node: Node) -> list[Value]:
        varies = permuted = _NONE
        for value in node.inputs:
            if (more := self._varies.get(value)) is not varies:
                varies = _union(varies, more)
            if self._permuted:
                permuted = _union(permuted, self._permuted.get(value))
        if node.name == MANUAL and node.role is Role.LINK:
            holder, index = node.wire(0)
            if holder.name == MANUAL:
                if holder not in self._in_shardings:
                    self._in_shardings[holder] = per_value(holder.attribute("in_shardings"))
                if not _may_be_replicas(node.inputs[0], node.output):
                    varies |= _split_axes(holder, self._in_shardings[holder][index])
            else:
                left = frozenset(manual_axes(node))
                varies, permuted = varies - left, permuted - left
        elif node.name == "collective_permute":
            permuted |= varies
        elif node.role in COLLECTIVES:
            joined = self._joined(node)
            if joined is None:
                varies = _NONE
            elif node.name in ("all_to_all", "reduce_scatter"):
                varies |= joined
            else:
                varies -= joined
        elif node.role is Role.OTHER and "collective" in node.name:
            varies = _NONE
        changed = []
        for output in node.outputs:
            if self._varies.get(output, _NONE) != varies or (
                (permuted or self._permuted) and self._permuted.get(output, _NONE) != permuted
            ):
                self._varies[output] = varies
                if permuted or output in self._permuted:
                    self._permuted[output] = permuted
                changed.append(output)
        return changed

    def _joined(self, collective: Node) -> Axes | None:
        """The axes whose devices a collective joins, if they are whole axes."""
        key = (collective.attribute("replica_groups"), collective.block)
        if key not in self._group_axes:
            self._group_axes[key] = self._axes_of_groups(collective)
        return self._group_axes[key]

    def _axes_of_groups(self, collective: Node) -> Axes | None:
        groups = self._groups.groups(collective)
        mesh = enclosing_mesh(collective.block, self._program.module)
        if groups is None or mesh is None:
            return None
        row = set(groups.rows[0])
        axes = tuple(
            name
            for name in mesh.names
            if any(np.isin(line, list(row)).sum() > 1 for line in mesh.groups((name,)))
        )
        return frozenset(axes) if mesh.count(axes) == groups.size else None


def _union(axes: Axes, more: Axes | None) -> Axes:
    return axes if not more or more is axes else (axes | more if axes else more)


def _may_be_replicas(whole: Value, shard: Value) -> bool:
    """pmap takes equal copies as the rows of one array, and gives each device one row."""
    return shard.shape[:1] == (1,) and shard.shape[1:] == whole.shape[1:]


def _split_axes(manual: Node, attribute: ir.Attribute) -> Axes:
    sharding = sdy.TensorShardingAttr(attribute)
    dimensions = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
    named = {sdy.AxisRefAttr(axis).name for dimension in dimensions for axis in dimension.axes}
    return frozenset(named.intersection(manual_axes(manual)))
