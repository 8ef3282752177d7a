"""The collectives that a program spells out, as under `shard_map`."""

import math

from jaxlib.mlir import ir

from bf16lower_passes.analysis.automatic_sharding import (
    AutomaticSharding,
    Propagation,
    Sharding,
    automatic_sharding,
    is_wholly_manual,
    mesh_around,
)
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.varying_axes import VaryingAxes
from bf16lower_passes.decisions import Reason
from bf16lower_passes.declarations import Collectives
from bf16lower_passes.ir import shardings
from bf16lower_passes.ir.nodes import Mark, Node, Place, Value
from bf16lower_passes.ir.op_table import COLLECTIVES, FLOAT_BYTES, HALF, Role, element_bytes
from bf16lower_passes.ir.replica_groups import GroupReader, Groups, moves_between_devices
from bf16lower_passes.targets import HARDWARE
from bf16lower_passes.transforms.collectives.eligibility import (
    ALREADY_NARROW,
    HIDDEN,
    TOO_SMALL,
    Eligibility,
)
from bf16lower_passes.transforms.collectives.ledger import Ledger
from bf16lower_passes.transforms.collectives.sums import Sum, Summand
from bf16lower_passes.transforms.collectives.wire import Cuts, SumSize, reason_to_leave_sum


def split_operands(program: Program, options: Collectives) -> None:
    """Give each operand an op of its own, so that a loss is judged apart from its gradients."""
    reader = GroupReader(program.module)
    for node in program.with_role(Role.COLLECTIVE_SUM, Role.COLLECTIVE_MOVE):
        sizes = [v.size * FLOAT_BYTES[v.dtype] for v in node.data + node.outputs if v.is_float]
        if len(node.inputs) < 2 or max(sizes, default=-1) < options.min_collective_bytes:
            continue
        if (groups := reader.groups(node)) is not None and groups.size > 1:
            pairs = zip(node.inputs, node.outputs, strict=True)
            program.replace_op(node, *(_with_one_operand(program, node, *pair) for pair in pairs))


def _with_one_operand(program: Program, node: Node, operand: Value, result: Value) -> Value:
    place = Place.before(node)

    def copy_combiner(region: ir.Region) -> None:
        donor = node.op.clone(place.point).operation
        donor.regions[0].blocks[0].append_to(region)
        donor.erase()

    attributes = dict(node.op.attributes.items())
    regions = [copy_combiner] * len(node.regions)
    single = program.create(place, node.name, [operand], [result.handle.type], attributes, regions)
    program.inherit_id(single, node)
    return single.output


class ExplicitCollectives:
    """Judges each one, and lists those to compress."""

    def __init__(
        self,
        program: Program,
        options: Collectives,
        eligibility: Eligibility,
        ledger: Ledger,
        propagation: Propagation | None,
    ) -> None:
        self.sums: list[Sum] = []
        self.moves: list[Node] = []
        self._program, self._options = program, options
        self._eligibility, self._ledger, self._propagation = eligibility, ledger, propagation
        reader = GroupReader(program.module)
        for node in program.with_role(*COLLECTIVES):
            if node.has(Mark.WIRE) or eligibility.keep.is_settled(node):
                continue
            if node.name == "collective_permute":
                if moves_between_devices(node):
                    self._judge_move(node, 1, 1)
            elif (groups := reader.groups(node)) is None:
                reason = Reason("irregular-groups", "its groups of devices are irregular")
                ledger.kept(node, node.name, reason, 0)
            elif groups.size > 1 and node.role is Role.COLLECTIVE_MOVE:
                self._judge_move(node, groups.size - 1, groups.size)
            elif groups.size > 1:
                self._judge_sum(node, groups)

    def _judge_move(self, node: Node, remote: int, parts: int) -> None:
        """Of the result's `parts` equal parts, `remote` come from other devices."""
        value = node.inputs[0]
        elements = sum(math.prod(self._shard(result)) for result in node.outputs)
        if value.dtype in HALF:
            refusal: Reason | None = ALREADY_NARROW
        else:
            refusal = self._eligibility.against_move(node, value, elements // len(node.outputs))
        sent = elements * remote // parts
        if refusal is None and len(node.inputs) == 1:
            self._ledger.moved(node, node.name, sent)
            self.moves.append(node)
        else:
            self._ledger.kept(
                node, node.name, refusal or TOO_SMALL, sent * element_bytes(value.dtype)
            )

    def _judge_sum(self, node: Node, groups: Groups) -> None:
        cuts: Cuts = ()
        if node.name == "reduce_scatter":
            cuts = ((node.attribute("scatter_dimension").value, groups.size),)
        elements = sum(math.prod(self._shard(value)) for value in node.inputs)
        size = SumSize(elements, groups.size, groups.size if cuts else 1)
        value = node.inputs[0]
        if refusal := self._against_sum(node, size, groups, cuts):
            self._ledger.kept(node, node.name, refusal, size.ring_bytes(element_bytes(value.dtype)))
            return
        # The exchange lays each array out anew, which only a device's own shard can bear.
        is_own_shard = is_wholly_manual(self._program, node.block)
        mesh = None if is_own_shard else mesh_around(self._program, node.block)
        dims = () if mesh is None else self._sharding(value).dims
        term = Summand(node, value, self._shard(value), dims)
        variation = self._program.analysis(VaryingAxes)
        varying = variation.own_axes(node.output).union(*dims)
        self.sums.append(Sum((node,), (term,), groups, cuts, mesh, dims, varying))

    def _against_sum(self, node: Node, size: SumSize, groups: Groups, cuts: Cuts) -> Reason | None:
        value = node.inputs[0]
        if node.role is not Role.COLLECTIVE_SUM:
            return Reason("not-a-sum", "it is not a sum")
        if refusal := self._eligibility.against_sum(
            node, size.elements // len(node.inputs), size.devices, size.shards
        ):
            return refusal
        if len(node.inputs) > 1:
            return TOO_SMALL
        if value.dtype != node.output.dtype:
            text = f"it already sends {value.dtype} and adds in {node.output.dtype}"
            return Reason("already-narrow", text)
        if automatic_sharding(self._program, node.block) is AutomaticSharding.HIDDEN:
            return HIDDEN
        sharding = self._sharding(value)
        if not sharding.divides(value.shape) or any(sharding.dims[axis] for axis, _ in cuts):
            text = "automatic axes split it unevenly, or where it is scattered"
            return Reason("uneven-shards", text)
        return reason_to_leave_sum(size, groups, value.dtype, HARDWARE[self._options.target])

    def _sharding(self, value: Value) -> Sharding:
        if self._propagation is None:
            return Sharding.replicated(value)
        return self._propagation.of(value)

    def _shard(self, value: Value) -> shardings.Shape:
        sharding = self._sharding(value)
        shape = tuple(size if size >= 0 else 1 for size in value.shape)
        return shape if sharding.mesh is None else sharding.mesh.local(shape, sharding.dims)
