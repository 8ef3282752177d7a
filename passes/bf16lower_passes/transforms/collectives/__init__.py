"""--bf16-collectives: put large float collectives on a 16-bit wire, and add in f32."""

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.sharding_propagation import Propagation, has_free_axes
from bf16lower_passes.declarations import Collectives
from bf16lower_passes.ir.nodes import Node, Place
from bf16lower_passes.ir.op_table import COLLECTIVES, Role
from bf16lower_passes.ir.replica_groups import device_counts
from bf16lower_passes.transforms.collectives.auto_sharding import AutoSharding
from bf16lower_passes.transforms.collectives.buckets import form_buckets
from bf16lower_passes.transforms.collectives.explicit import ExplicitCollectives, split_operands
from bf16lower_passes.transforms.collectives.ledger import Ledger
from bf16lower_passes.transforms.collectives.sharded_ops import spell_out
from bf16lower_passes.transforms.collectives.sums import Sum, merge_added, replace_by_exchange
from bf16lower_passes.transforms.collectives.wire import move_encoded
from bf16lower_passes.transforms.collectives.wire_cost import fan_out
from bf16lower_passes.transforms.collectives.wire_guards import HIDDEN, WireGuards


def run(program: Program, options: Collectives) -> None:
    is_automatic = _shows_shardings(program) and has_free_axes(program)
    if not is_automatic and not program.with_role(*COLLECTIVES):
        return
    split_operands(program, options)
    propagation = _propagate(program) if is_automatic else None
    guards, ledger = WireGuards(program, options), Ledger(program)
    explicit = ExplicitCollectives(program, options, guards, ledger, propagation)
    sums = explicit.sums
    left_to_xla = program.with_role(Role.CONTRACTION) if is_automatic else []
    if propagation is not None:
        automatic = AutoSharding(program, options, guards, ledger, propagation)
        sums += spell_out(program, automatic.ops)
        left_to_xla = automatic.left_to_xla
    _exchange(program, merge_added(sums), options, ledger)
    for node in explicit.moves:
        move_encoded(program, node)
    for node in program.rounded_results.intersection(left_to_xla):
        _round_after_sum(program, node)


def _round_after_sum(program: Program, node: Node) -> None:
    """XLA would add the devices' parts in the type of the result."""
    result, users = node.output, list(node.output.users)
    program.set_dtype(result, "f32")
    program.replace(result, program.convert(Place.after(result), result, "bf16"), users)


def _shows_shardings(program: Program) -> bool:
    caller = program.caller
    if caller is None or not (caller.hides_shardings or caller.manual_axes):
        return True
    if caller.hides_shardings and device_counts(program.module)[1] > 1:
        program.record("kept", None, HIDDEN.reason, remedy=HIDDEN.remedy)
    return False


def _propagate(program: Program) -> Propagation | None:
    propagation = Propagation(program)
    if not propagation.succeeded:
        program.record("kept", None, "Shardy cannot tell what automatic sharding will send")
    return propagation if propagation.succeeded else None


def _exchange(program: Program, sums: list[Sum], options: Collectives, ledger: Ledger) -> None:
    exchanges = []
    for bucket in form_buckets(program, sums, options.target):
        elements = sum(total.size.elements for total in bucket)
        neighbours = fan_out(elements, bucket[0].groups.size, options.target)
        exchanges.append((bucket, neighbours))
        for total in bucket:
            ledger.summed(total, neighbours, is_shared=len(bucket) > 1)
    for bucket, neighbours in reversed(exchanges):  # A sum's operand may be an earlier total.
        replace_by_exchange(program, bucket, neighbours)
