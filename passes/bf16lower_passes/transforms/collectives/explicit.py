"""The collectives that a program spells out, as under `shard_map`."""

import math

from jaxlib.mlir import ir

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.sharding_propagation import Propagation, Sharding
from bf16lower_passes.analysis.varying_axes import Variation
from bf16lower_passes.declarations import Collectives
from bf16lower_passes.ir import shardings
from bf16lower_passes.ir.nodes import Block, Node, Place, Value
from bf16lower_passes.ir.op_table import COLLECTIVES, FLOAT_BYTES, HALF, Role
from bf16lower_passes.ir.replica_groups import GroupReader, Groups, moves_between_devices
from bf16lower_passes.transforms.collectives.ledger import Ledger, item_bytes
from bf16lower_passes.transforms.collectives.sums import Sum, Term
from bf16lower_passes.transforms.collectives.wire import WIRE_MARK, Cuts
from bf16lower_passes.transforms.collectives.wire_cost import SumSize, reason_not_to_exchange
from bf16lower_passes.transforms.collectives.wire_guards import (
    ALREADY_NARROW,
    HIDDEN,
    TOO_SMALL,
    Refusal,
    WireGuards,
)


def split_operands(program: Program, options: Collectives) -> None:
    """Give each operand an op of its own, so that a loss is judged apart from its gradients."""
    reader = GroupReader(program.module)
    for node in program.with_role(Role.COLLECTIVE_SUM, Role.COLLECTIVE_MOVE):
        sizes = [v.size * FLOAT_BYTES[v.dtype] for v in node.data + node.outputs if v.is_float]
        if len(node.inputs) < 2 or max(sizes, default=-1) < options.min_collective_bytes:
            continue
        if (groups := reader.groups(node)) is not None and groups.size > 1:
            for operand, result in zip(node.inputs, node.outputs, strict=True):
                program.replace(result, _with_one_operand(program, node, operand, result))
            program.erase(node)


def _with_one_operand(program: Program, node: Node, operand: Value, result: Value) -> Value:
    place = Place.before(node)
    single = ir.Operation.create(
        node.op.name,
        results=[result.handle.type],
        operands=[operand.handle],
        attributes={name: node.op.attributes[name] for name in node.op.attributes},
        regions=len(node.regions),
        loc=place.location,
        ip=place.point,
    )
    if node.regions:
        donor = node.op.clone(place.point).operation
        donor.regions[0].blocks[0].append_to(single.regions[0])
        donor.erase()
    return program.adopt(single, node.block).output


class ExplicitCollectives:
    """Judges each one, and lists those to compress."""

    def __init__(
        self,
        program: Program,
        options: Collectives,
        guards: WireGuards,
        ledger: Ledger,
        propagation: Propagation | None,
    ) -> None:
        self.sums: list[Sum] = []
        self.moves: list[Node] = []
        self._program, self._options = program, options
        self._guards, self._ledger, self._propagation = guards, ledger, propagation
        self._meshes: dict[Block, shardings.Mesh | None] = {}
        reader = GroupReader(program.module)
        for node in program.with_role(*COLLECTIVES):
            if node.attribute(WIRE_MARK) is not None or guards.keep.is_settled(node):
                continue
            if node.name == "collective_permute":
                if moves_between_devices(node):
                    self._judge_move(node, 1, 1)
            elif (groups := reader.groups(node)) is None:
                ledger.kept(node, node.name, Refusal("its groups of devices are irregular"), 0)
            elif groups.size > 1 and node.role is Role.COLLECTIVE_MOVE:
                self._judge_move(node, groups.size - 1, groups.size)
            elif groups.size > 1:
                self._judge_sum(node, groups)

    def _judge_move(self, node: Node, remote: int, parts: int) -> None:
        """Of the result's `parts` equal parts, `remote` come from other devices."""
        value = node.inputs[0]
        elements = sum(math.prod(self._shard(result)) for result in node.outputs)
        if value.dtype in HALF:
            refusal: Refusal | None = ALREADY_NARROW
        else:
            refusal = self._guards.against_move(node, value, elements // len(node.outputs))
        sent = elements * remote // parts
        if refusal is None and len(node.inputs) == 1:
            self._ledger.moved(node, node.name, sent)
            self.moves.append(node)
        else:
            self._ledger.kept(node, node.name, refusal or TOO_SMALL, sent * item_bytes(value.dtype))

    def _judge_sum(self, node: Node, groups: Groups) -> None:
        cuts: Cuts = ()
        if node.name == "reduce_scatter":
            cuts = ((node.attribute("scatter_dimension").value, groups.size),)
        elements = sum(math.prod(self._shard(value)) for value in node.inputs)
        size = SumSize(elements, groups.size, groups.size if cuts else 1)
        value = node.inputs[0]
        if refusal := self._against_sum(node, size, cuts):
            self._ledger.kept(node, node.name, refusal, size.ring_bytes(item_bytes(value.dtype)))
            return
        # The exchange lays each array out anew, which only a device's own shard can bear.
        mesh = self._mesh_with_free_axes(node)
        dims = () if mesh is None else self._sharding(value).dims
        term = Term(node, value, self._shard(value), dims)
        varying = self._program.analysis(Variation).axes(value).union(*dims)
        self.sums.append(Sum((node,), (term,), groups, cuts, mesh, dims, varying))

    def _against_sum(self, node: Node, size: SumSize, cuts: Cuts) -> Refusal | None:
        value = node.inputs[0]
        if node.role is not Role.COLLECTIVE_SUM:
            return Refusal("it is not a sum")
        if refusal := self._guards.against_sum(
            node, size.elements // len(node.inputs), size.devices
        ):
            return refusal
        if len(node.inputs) > 1:
            return TOO_SMALL
        if value.dtype != node.output.dtype:
            return Refusal(f"it already sends {value.dtype} and adds in {node.output.dtype}")
        caller = self._program.caller
        if (
            caller
            and caller.hides_shardings
            and (caller.manual_axes or self._mesh_with_free_axes(node))
        ):
            return HIDDEN
        sharding = self._sharding(value)
        if not sharding.divides(value.shape) or any(sharding.dims[axis] for axis, _ in cuts):
            return Refusal("automatic axes split it unevenly, or where it is scattered")
        reason = reason_not_to_exchange(size, value.dtype, self._options.target)
        return Refusal(reason) if reason else None

    def _mesh_with_free_axes(self, node: Node) -> shardings.Mesh | None:
        if node.block not in self._meshes:  # Reading one takes as long as a region has operands.
            self._meshes[node.block] = shardings.enclosing_mesh(node.block, self._program.module)
        mesh = self._meshes[node.block]
        if mesh is None or mesh.count(self._free_axes(mesh, node)) == 1:
            return None
        return mesh

    def _free_axes(self, mesh: shardings.Mesh, node: Node) -> set[str]:
        outer = self._program.caller.manual_axes if self._program.caller else ()
        return set(shardings.free_axes(mesh, node.block)).difference(outer)

    def _sharding(self, value: Value) -> Sharding:
        if self._propagation is None:
            return Sharding.replicated(value)
        return self._propagation.of(value)

    def _shard(self, value: Value) -> shardings.Shape:
        sharding = self._sharding(value)
        shape = tuple(size if size >= 0 else 1 for size in value.shape)
        return shape if sharding.mesh is None else sharding.mesh.local(shape, sharding.dims)
