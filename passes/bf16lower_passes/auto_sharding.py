"""The collectives that XLA's partitioner would add, which the IR does not show.

Shardy tells how each value will be sharded. From that follows what an op must send: operands that
are not where it needs them, and partial sums. Both are then spelled out, on the 16-bit wire.
"""

import math
from dataclasses import dataclass

from bf16lower_passes import partitioning, shardings, wire
from bf16lower_passes.declarations import Collectives
from bf16lower_passes.graph import combiner
from bf16lower_passes.nodes import Block, Node, Place, Value
from bf16lower_passes.op_table import HALF, Role
from bf16lower_passes.partial_sums import partial_sum
from bf16lower_passes.partitioning import Array, Plan, Rule
from bf16lower_passes.program import Program
from bf16lower_passes.propagation import Propagation
from bf16lower_passes.replica_groups import Groups
from bf16lower_passes.shardings import Dims, Mesh
from bf16lower_passes.sums import Sum
from bf16lower_passes.target import ACCELERATORS
from bf16lower_passes.variation import Variation
from bf16lower_passes.wire_cost import SumSize, reason_not_to_exchange
from bf16lower_passes.wire_guards import Refusal, WireGuards
from bf16lower_passes.wire_ledger import Ledger, item_bytes, name_of_sum

_SUMMING = frozenset({Role.CONTRACTION, Role.SUM, Role.SCATTER_ADD})
_ONLY_XLA = Refusal("it is sharded in a way that only XLA's partitioner can split")


@dataclass(frozen=True)
class _Site:
    """An op that sends something which can be compressed."""

    node: Node
    mesh: Mesh
    rule: Rule
    plan: Plan
    moves: dict[int, Dims]  # The operands to send as 16 bits, with the shardings that they have.
    sums: bool
    wanted: Dims  # For the result.
    moves_result: bool
    bypassed: tuple[Node, ...]
    varying: frozenset[str]  # Along the manual axes.


class AutoSharding:
    def __init__(
        self,
        program: Program,
        options: Collectives,
        guards: WireGuards,
        ledger: Ledger,
        propagation: Propagation,
    ) -> None:
        self._program, self._options = program, options
        self._guards, self._ledger, self._propagation = guards, ledger, propagation
        self._scalars = program.scalars
        self._judged: dict[tuple[Value, Dims, Block], bool] = {}
        self._moved: dict[tuple[Value, Dims, Block], Value] = {}
        self._sites = [site for node in program.in_order() if (site := self._judge(node))]

    def rewrite(self) -> list[Sum]:
        """Compress the moves, and return the sums, which are now ready for an exchange."""
        return [total for site in self._sites if (total := self._rewrite(site))]

    def _judge(self, node: Node) -> _Site | None:
        if node.role is Role.LINK or len(node.outputs) != 1 or not node.output.is_float:
            return None
        found = [self._propagation.of(value) for value in (*node.inputs, node.output)]
        meshes = {sharding.mesh for sharding in found if sharding.mesh is not None}
        is_costly = node.role in _SUMMING and node.name != "scatter"
        sums = node.role in _SUMMING or node.name == "gather"
        if not meshes or (not sums and len({s for s in found if s.dims}) == 1):
            return None
        rule = partitioning.rule_for(node)
        if (rule is None and node.role is not Role.CONTRACTION) or self._guards.keep.is_settled(
            node
        ):
            return None
        values = (*node.inputs, node.output)
        is_regular = all(
            v.is_static and s.divides(v.shape) for v, s in zip(values, found, strict=True)
        )
        (mesh, *others), plan = meshes, None
        if rule is not None and is_regular and not others:
            wanted, bypassed = self._wanted(node.output, mesh) if sums else (found[-1].dims, ())
            operands = tuple(self._array(node.inputs[i], dims) for i, dims in rule.operands.items())
            result = Array(node.output.shape, rule.result, wanted)
            if sums:
                plan = partitioning.cheapest_plan(mesh, operands, result, is_costly)
            else:
                plan = partitioning.follow_result(operands, result)
        if rule is None or plan is None:
            if sums or any(
                not sharding.is_plain for sharding in found[:-1] if not any(sharding.dims)
            ):
                self._ledger.kept(node, "collectives", _ONLY_XLA, 0)
            return None
        site = _Site(
            node,
            mesh,
            rule,
            plan,
            moves={
                index: array.dims
                for index, array, dims in zip(rule.operands, operands, plan.operands, strict=True)
                if self._judge_move(node, node.inputs[index], mesh, array.dims, dims)
            },
            sums=bool(plan.summed) and self._judge_sum(node, mesh, plan),
            wanted=wanted,
            moves_result=self._judge_move(node, node.output, mesh, plan.total, wanted, False),
            bypassed=bypassed if plan.cuts else (),
            varying=self._program.analysis(Variation).axes(node.output),
        )
        return site if site.moves or site.sums or site.moves_result else None

    def _array(self, value: Value, labels: partitioning.Labels) -> Array:
        readers = sum(user.role is Role.CONTRACTION for user in value.users)
        return Array(value.shape, labels, self._propagation.of(value).dims, max(readers, 1))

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
            elif user.name not in shardings.CONSTRAINTS:
                break
            result = user.output
            sharding = self._propagation.of(result)
            dims = tuple(sharding.dims[axes.index(axis)] for axis in range(len(axes)))
            refines = all(new[: len(old)] == old for old, new in zip(wanted, dims, strict=True))
            if not (refines and sharding.mesh in (None, mesh) and sharding.divides(result.shape)):
                break
            if dims != wanted:
                wanted, bypassed = dims, tuple(passed)
            passed += [user] if user.name != "transpose" else []
        return wanted, bypassed

    def _judge_move(
        self, node: Node, value: Value, mesh: Mesh, source: Dims, target: Dims, shares: bool = True
    ) -> bool:
        sent = partitioning.elements_moved(mesh, value.shape, source, target)
        key = (value, target, node.block)
        if not sent or not value.is_float or value in self._scalars.uniform:
            return False
        refusal = self._guards.against_move(node, value, math.prod(mesh.local(value.shape, target)))
        if value.dtype in HALF and self._options.target in ACCELERATORS:
            # A cast is another matter: XLA is free to gather first and cast afterwards.
            was_f32 = self._guards.was_f32(value)
            refusal = refusal if was_f32 else Refusal("it is 16 bits wide as written")
        if not shares or self._judged.get(key) != (refusal is None):
            gathers = all(old[: len(new)] == new for old, new in zip(source, target, strict=True))
            op = "all_gather" if gathers else "all_to_all"
            if refusal is None:
                self._ledger.moved(node, op, sent)
            else:
                self._ledger.kept(node, op, refusal, sent * item_bytes(value.dtype))
        if shares:
            self._judged[key] = refusal is None
        return refusal is None

    def _judge_sum(self, node: Node, mesh: Mesh, plan: Plan) -> bool:
        result = node.output
        elements = math.prod(mesh.local(result.shape, plan.result))
        shards = mesh.count(axis for _, axes in plan.cuts for axis in axes)
        size = SumSize(elements, mesh.count(plan.summed), shards)
        if node.name == "gather":  # All but one of its terms are zeros.
            refusal = self._guards.against_move(node, result, elements)
        else:
            refusal = self._guards.against_sum(node, elements, size.devices)
        if refusal is None and node.name == "reduce":
            if combiner(node) != "add" or self._scalars.known.get(node.inputs[1]) != 0:
                refusal = Refusal("it is not a plain sum")
        if refusal is None:
            reason = reason_not_to_exchange(size, result.dtype, self._options.target)
            refusal = Refusal(reason) if reason else None
        if refusal is not None:
            sent = size.ring_bytes(item_bytes(result.dtype))
            self._ledger.kept(node, name_of_sum(size), refusal, sent)
        return refusal is None

    def _rewrite(self, site: _Site) -> Sum | None:
        program, node, mesh, plan = self._program, site.node, site.mesh, site.plan
        operands = {index: node.inputs[index] for index in site.rule.operands}
        for index, target in zip(site.rule.operands, plan.operands, strict=True):
            if index in site.moves:
                key = (operands[index], target, node.block)
                if key not in self._moved:
                    source = site.moves[index]
                    self._moved[key] = self._move(Place.before(node), key[0], mesh, source, target)
                operands[index] = self._moved[key]
                program.set_input(node, index, operands[index])
        for constraint in site.bypassed if site.sums else ():
            program.replace(constraint.output, constraint.inputs[0])
            program.erase(constraint)
        if site.sums and node.name == "scatter":
            self._add_table_afterwards(node)
        self._deliver(site)
        if not site.sums:
            return None
        term = partial_sum(program, node, operands, mesh, plan)
        cuts = tuple((axis, mesh.count(axes)) for axis, axes in plan.cuts)
        varying = site.varying.union(*term.dims)
        groups = Groups.of(mesh.groups(plan.group))
        return Sum((node,), (term,), groups, cuts, mesh, plan.total, varying)

    def _deliver(self, site: _Site) -> None:
        """Bring the result to the sharding that the rest of the program was planned for."""
        result = site.node.output
        place, readers = Place.after(result), list(result.users)
        if site.moves_result:
            delivered = self._move(place, result, site.mesh, site.plan.total, site.wanted)
        elif site.node.name in shardings.CONSTRAINTS or (
            site.sums and site.plan.total == site.wanted
        ):
            return
        else:
            delivered = shardings.constrain(self._program, place, result, site.mesh, site.wanted)
        self._program.replace(result, delivered, readers)

    def _move(self, place: Place, value: Value, mesh: Mesh, source: Dims, target: Dims) -> Value:
        bits = wire.encode(self._program, place, value)
        for dims in (source, target):
            bits = shardings.constrain(self._program, place, bits, mesh, dims)
        return wire.decode(self._program, place, bits, value.dtype)

    def _add_table_afterwards(self, scatter: Node) -> None:
        """Only the updates go on the wire; the table that they are added to is not rounded."""
        program, table, result = self._program, scatter.inputs[0], scatter.output
        if self._scalars.known.get(table) != 0:
            readers = list(result.users)
            total = program.create(Place.after(result), "add", [table, result], [table.handle.type])
            program.replace(result, total.output, readers)
            empty = wire.zeros(program, Place.before(scatter), table.shape, table.dtype)
            program.set_input(scatter, 0, empty)
