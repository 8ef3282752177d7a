"""--bf16-collectives: put large float collectives on a 16-bit wire."""

from collections.abc import Callable
from functools import partial

from bf16lower_passes.analysis.automatic_sharding import (
    AutomaticSharding,
    Propagation,
    automatic_sharding,
)
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.declarations import Collectives
from bf16lower_passes.ir.nodes import Mark, Node
from bf16lower_passes.ir.op_table import COLLECTIVES, Role
from bf16lower_passes.rewrites.retype import round_afterwards
from bf16lower_passes.targets import HARDWARE, Hardware
from bf16lower_passes.transforms.collectives.auto_sharding import ImpliedCollectives
from bf16lower_passes.transforms.collectives.eligibility import HIDDEN, Eligibility
from bf16lower_passes.transforms.collectives.explicit import ExplicitCollectives, split_operands
from bf16lower_passes.transforms.collectives.ledger import Ledger
from bf16lower_passes.transforms.collectives.sharded_ops import spell_out
from bf16lower_passes.transforms.collectives.sums import (
    Sum,
    form_buckets,
    merge_added,
    replace_by_exchange,
    replace_by_native,
)
from bf16lower_passes.transforms.collectives.wire import fan_out, is_native, move_encoded

_GSPMD = Reason(
    "gspmd-sharding",
    "its shardings are GSPMD's, which the passes do not follow, so XLA's collectives stay in f32",
    "leave jax_use_shardy_partitioner on",
)


def run(program: Program, options: Collectives) -> None:
    sharding = automatic_sharding(program)
    if sharding is AutomaticSharding.HIDDEN:
        program.record("kept", None, HIDDEN)
    elif sharding is AutomaticSharding.GSPMD:
        program.record("kept", None, _GSPMD)
    is_automatic = sharding is AutomaticSharding.STATED
    if not is_automatic and not program.with_role(*COLLECTIVES):
        return
    split_operands(program, options)
    propagation = _propagate(program) if is_automatic else None
    eligibility, ledger = Eligibility(program, options), Ledger(program)
    explicit = ExplicitCollectives(program, options, eligibility, ledger, propagation)
    sums, as_integers = explicit.sums, not HARDWARE[options.target].copies_in_bitcast
    left_to_xla = program.with_role(Role.CONTRACTION) if is_automatic else []
    if propagation is not None:
        automatic = ImpliedCollectives(program, options, eligibility, ledger, propagation)
        sums += spell_out(program, automatic.ops, as_integers)
        left_to_xla = automatic.left_to_xla
    _send(program, merge_added(sums), options, ledger)
    for node in explicit.moves:
        move_encoded(program, node, as_integers)
    for node in left_to_xla:
        if node.outputs and node.has(Mark.STORED):
            # XLA would add the devices' parts in the type of the result.
            program.unmark(node, Mark.STORED)
            round_afterwards(program, node)


def _propagate(program: Program) -> Propagation | None:
    propagation = Propagation(program)
    if not propagation.succeeded:
        text = "Shardy cannot tell what automatic sharding will send"
        program.record("kept", None, Reason("propagation-failed", text))
    return propagation if propagation.succeeded else None


def _native(sums: list[Sum], hardware: Hardware) -> set[Sum]:
    """A small f32 sum joins the large ones beside it, where an exchange would add two launches."""
    large = {total for total in sums if is_native(total.size, hardware)}
    routes = {(total.node.block, total.groups) for total in large}
    wide = (total for total in sums if total.node.output.dtype == "f32")
    return large | {total for total in wide if (total.node.block, total.groups) in routes}


def _send(program: Program, sums: list[Sum], options: Collectives, ledger: Ledger) -> None:
    hardware = HARDWARE[options.target]
    native = _native(sums, hardware)
    exchanged = [total for total in sums if total not in native]
    rewrites: dict[Node, Callable[[], None]] = {}
    for total in filter(native.__contains__, sums):
        ledger.summed_natively(total)
        rewrites[total.node] = partial(replace_by_native, program, total)
    for bucket in form_buckets(program, exchanged, hardware):
        elements = sum(total.size.elements for total in bucket)
        neighbours = fan_out(elements, bucket[0].groups, hardware)
        rewrites[bucket[0].node] = partial(
            replace_by_exchange, program, bucket, neighbours, not hardware.copies_in_bitcast
        )
        for total in bucket:
            ledger.summed(total, neighbours, is_shared=len(bucket) > 1)
    # A sum's operand may be an earlier total.
    for node in [node for node in reversed(program.in_order()) if node in rewrites]:
        rewrites[node]()
