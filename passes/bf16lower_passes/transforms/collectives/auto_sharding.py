"""The collectives that XLA's partitioner would add, which the IR does not show.

Shardy tells how each value will be sharded. From that follows what an op must send: operands that
are not where it needs them, and partial sums. This module judges each of those.
"""

import math

from bf16lower_passes.analysis.automatic_sharding import Propagation
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.varying_axes import VaryingAxes
from bf16lower_passes.decisions import Reason
from bf16lower_passes.declarations import Collectives
from bf16lower_passes.ir.axes import Labels
from bf16lower_passes.ir.nodes import Block, Mark, Node, Value
from bf16lower_passes.ir.op_table import HALF, Role, element_bytes
from bf16lower_passes.ir.replica_groups import Groups
from bf16lower_passes.ir.shardings import CONSTRAINTS, Dims, Mesh
from bf16lower_passes.targets import HARDWARE
from bf16lower_passes.transforms.collectives import partitioning
from bf16lower_passes.transforms.collectives.eligibility import ALREADY_NARROW, Eligibility
from bf16lower_passes.transforms.collectives.ledger import Ledger, name_of_sum
from bf16lower_passes.transforms.collectives.partitioning import ShardedArray, ShardingPlan
from bf16lower_passes.transforms.collectives.sharded_ops import ShardedOp
from bf16lower_passes.transforms.collectives.wire import SumSize, reason_to_leave_sum

_ONLY_XLA = Reason("only-xla", "it is sharded in a way that only XLA's partitioner can split")


class ImpliedCollectives:
    """Lists in `ops` those to rewrite, and in `left_to_xla` those whose sums it may add."""

    def __init__(
        self,
        program: Program,
        options: Collectives,
        eligibility: Eligibility,
        ledger: Ledger,
        propagation: Propagation,
    ) -> None:
        self._program, self._options = program, options
        self._hardware = HARDWARE[options.target]
        self._eligibility, self._ledger, self._propagation = eligibility, ledger, propagation
        self._recorded: set[tuple[Value, Dims, Dims, Block, bool]] = set()
        self._readers: dict[Value, int] = {}
        self.left_to_xla: list[Node] = []
        self.ops = [op for node in program.in_order() if (op := self._judge(node))]

    def _judge(self, node: Node) -> ShardedOp | None:
        if node.role is Role.LINK or len(node.outputs) != 1 or not node.output.is_float:
            return None
        values = (*node.inputs, node.output)
        found = [self._propagation.of(value) for value in values]
        meshes = {sharding.mesh for sharding in found if sharding.mesh is not None}
        may_sum = _has_choices(node) or node.role is Role.SUM
        if not meshes or (not may_sum and len({s for s in found if s.dims}) == 1):
            return None
        if self._eligibility.keep.is_settled(node):
            return None
        op = None
        is_even = all(
            v.is_static and s.divides(v.shape) for v, s in zip(values, found, strict=True)
        )
        if is_even and len(meshes) == 1:
            op = self._plan(node, meshes.pop())
        if op is None:
            self.left_to_xla.append(node)
            if _has_choices(node) or node.name in CONSTRAINTS:
                self._ledger.kept(node, "collectives", _ONLY_XLA, 0)
            return None
        for index, source, target in op.routes():
            if self._judge_move(op, node.inputs[index], source, target):
                op.narrow_operands.add(index)
        op.narrow_sum = bool(op.plan.summed) and self._judge_sum(node, op.mesh, op.plan)
        op.narrow_result = self._judge_move(op, node.output, op.plan.total, op.wanted)
        if op.narrow_sum:
            op.varying = self._program.analysis(VaryingAxes).axes(node.output)
        is_narrowed = op.narrow_operands or op.narrow_sum or op.narrow_result
        return op if is_narrowed or self._spares_a_large_array(op) else None

    def _plan(self, node: Node, mesh: Mesh) -> ShardedOp | None:
        labels = partitioning.labels_for(node)
        if labels is None:
            return None
        of_operands, of_result = labels
        wanted = self._propagation.of(node.output).dims
        bypassed: tuple[Node, ...] = ()
        if _has_choices(node) or node.role is Role.SUM:
            wanted, bypassed = self._wanted(node.output, mesh)
        operands = tuple(self._array(node.inputs[i], dims) for i, dims in of_operands.items())
        result = ShardedArray(node.output.shape, of_result, wanted)
        plan: ShardingPlan | None
        if _has_choices(node):
            plan = partitioning.cheapest_plan(mesh, operands, result, node.role is Role.CONTRACTION)
        else:
            leader = operands[0] if node.role is Role.SUM else result
            plan = partitioning.plan_like(leader, operands, result)
        if plan is None:
            return None
        sources = {index: array.dims for index, array in zip(of_operands, operands, strict=True)}
        return ShardedOp(node, mesh, plan, sources, wanted, bypassed)

    def _array(self, value: Value, labels: Labels) -> ShardedArray:
        if value not in self._readers:
            self._readers[value] = max(1, sum(map(_has_choices, value.users)))
        return ShardedArray(
            value.shape, labels, self._propagation.of(value).dims, self._readers[value]
        )

    def _wanted(self, result: Value, mesh: Mesh) -> tuple[Dims, tuple[Node, ...]]:
        """A result that is only transposed and then split further can be scattered at once, past
        the constraints on the way. Explicit axes put one after every op."""
        wanted = self._propagation.of(result).dims
        axes = list(range(len(result.shape)))
        passed: list[Node] = []
        bypassed: tuple[Node, ...] = ()
        while len(result.users) == 1 and (user := result.users[0]).block is result.block:
            if user.name == "transpose":
                axes = [axes[axis] for axis in user.attribute("permutation")]
            elif user.name not in CONSTRAINTS:
                break
            result = user.output
            sharding = self._propagation.of(result)
            if sharding.mesh not in (None, mesh) or not sharding.divides(result.shape):
                break
            dims = tuple(sharding.dims[axes.index(axis)] for axis in range(len(axes)))
            if not _refines(dims, wanted):
                break
            if dims != wanted:
                wanted, bypassed = dims, tuple(passed)
            if user.name in CONSTRAINTS:
                passed.append(user)
        return wanted, bypassed

    def _judge_move(self, op: ShardedOp, value: Value, source: Dims, target: Dims) -> bool:
        node, mesh = op.node, op.mesh
        sent = partitioning.elements_moved(mesh, value.shape, source, target)
        if not sent or not value.is_float or value in self._program.scalars.uniform:
            return False
        refusal = self._eligibility.against_move(
            node, value, math.prod(mesh.local(value.shape, target))
        )
        # A CPU would promote 16 bits to f32, and any backend may gather first and cast afterwards.
        if value.dtype in HALF and self._hardware.has_narrow_collectives:
            refusal = refusal if self._eligibility.was_f32(value) else ALREADY_NARROW
        move = (value, source, target, node.block, refusal is None)
        if move not in self._recorded:
            self._recorded.add(move)
            name = "all_gather" if _refines(source, target) else "all_to_all"
            if refusal is None:
                self._ledger.moved(node, name, sent)
            else:
                self._ledger.kept(node, name, refusal, sent * element_bytes(value.dtype))
        return refusal is None

    def _judge_sum(self, node: Node, mesh: Mesh, plan: ShardingPlan) -> bool:
        result = node.output
        elements = math.prod(mesh.local(result.shape, plan.result))
        shards = mesh.count(axis for _, axes in plan.cuts for axis in axes)
        size = SumSize(elements, mesh.count(plan.summed), shards)
        written = "f32" if node.has(Mark.STORED) else result.dtype
        if node.name == "gather":  # All but one of its terms are zeros.
            refusal = self._eligibility.against_move(node, result, elements)
        else:
            refusal = self._eligibility.against_sum(node, elements, size.devices, shards)
        if refusal is None:
            groups = Groups.of(mesh.groups(plan.summed))
            refusal = reason_to_leave_sum(size, groups, written, self._hardware)
        if refusal is not None:
            self.left_to_xla.append(node)
            sent = size.ring_bytes(element_bytes(written))
            self._ledger.kept(node, name_of_sum(size), refusal, sent)
        return refusal is None

    def _spares_a_large_array(self, op: ShardedOp) -> bool:
        """Whether the plan moves only small operands. Left to itself, XLA may send a large one."""
        node, smallest = op.node, self._options.min_collective_bytes
        if not _has_choices(node) or self._eligibility.keep.reason(node):
            return False
        moved = [
            node.inputs[index]
            for index, source, target in op.routes()
            if partitioning.elements_moved(op.mesh, node.inputs[index].shape, source, target)
        ]

        def is_large(value: Value) -> bool:
            return value.is_float and value.size * element_bytes(value.dtype) >= smallest

        spares = bool(moved) and not any(map(is_large, moved))
        if spares and any(map(is_large, (*node.inputs, node.output))):
            reason = Reason("small-operands-move", "only its small operands change devices")
            self._program.record("rewritten", node, reason)
            return True
        return False


def _has_choices(node: Node) -> bool:
    """Whether there are several ways to split the op, which send different arrays."""
    return node.role in (Role.CONTRACTION, Role.SCATTER_ADD) or node.name == "gather"


def _refines(finer: Dims, coarser: Dims) -> bool:
    return all(a[: len(b)] == b for a, b in zip(finer, coarser, strict=True))
