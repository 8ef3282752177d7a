"""--bf16-store-activations: hold large activations in bf16, and rebuild what follows from them."""

from bf16lower_passes.analysis.automatic_sharding import AutomaticSharding, automatic_sharding
from bf16lower_passes.analysis.keep import Keep
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.declarations import StoreActivations
from bf16lower_passes.ir.marks import Mark
from bf16lower_passes.ir.nodes import is_edge
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.targets import HARDWARE
from bf16lower_passes.transforms.store_activations.late_widening import widen_late
from bf16lower_passes.transforms.store_activations.rematerialize import rematerialize_saved
from bf16lower_passes.transforms.store_activations.selection import select
from bf16lower_passes.transforms.store_activations.storage import store_results, store_stacks


def run(program: Program, options: StoreActivations) -> None:
    hardware, contractions = HARDWARE[options.target], program.with_role(Role.CONTRACTION)
    narrowed = {node for node in contractions if node.has(Mark.NARROWED)}
    stored = [node.output for node in contractions if node.output.dtype == "bf16"]
    if any(map(is_edge, program.with_role(Role.CAST))):
        stored = []  # The passes have run before, and what they widened is not worth rebuilding.
    if narrowed:
        sharding = automatic_sharding(program)
        is_sharded = sharding is AutomaticSharding.STATED
        # XLA would add up the devices' parts of a bf16 result in bf16.
        is_unseen = sharding in (AutomaticSharding.HIDDEN, AutomaticSharding.GSPMD)
        if not is_unseen and (options.collectives or not is_sharded):
            chosen = select(program, narrowed, options)
            store_stacks(program, chosen.stacks)
            stored += store_results(program, chosen, narrowed, hardware)
            for node in narrowed.intersection(chosen.results) if is_sharded else ():
                program.mark(node, Mark.STORED)
    for node in narrowed:
        program.unmark(node, Mark.NARROWED)
    keep = Keep(program, options.keep)
    rematerialize_saved(program, stored, keep, operands_too=hardware.rematerializes_operands)
    if hardware.copies_in_reshape:
        widen_late(program, stored)
