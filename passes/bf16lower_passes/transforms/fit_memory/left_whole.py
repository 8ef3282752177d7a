"""Say why each large value at the peak is still held whole, and what would change that."""

from bf16lower_passes.analysis.memory import Liveness
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.budgets import byte_size
from bf16lower_passes.decisions import Reason
from bf16lower_passes.declarations import FitMemory
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.shardings import MANUAL
from bf16lower_passes.rewrites.copies import is_repeatable
from bf16lower_passes.targets import HARDWARE

_LARGE_SHARE = 0.1  # Of the peak.
_SMALLER = "use a smaller batch, or shard it over more devices"


def explain_large_values(program: Program, options: FitMemory, was_short: bool) -> None:
    liveness, budget = program.analysis(Liveness, options.target), options.memory_budget
    least = _LARGE_SHARE * liveness.temporaries
    is_over = isinstance(budget, int) and liveness.arguments + liveness.temporaries > budget
    if not is_over:
        least = max(least, HARDWARE[options.target].large_bytes)
    for array in liveness.alive_at_peak() if liveness.temporaries >= least else ():
        if array.size >= least and array.maker and array.maker.node:
            why, remedy = _why(program, array.maker.node, was_short)
            text = f"its result of {byte_size(array.size)} is held whole, since {why}"
            program.record("kept", array.maker.node, Reason("held-whole", text, remedy))


def _why(program: Program, node: Node, was_short: bool) -> tuple[str, str]:
    if not was_short:
        return "no budget is exceeded", 'set memory_budget to a size, or to "min"'
    if not is_repeatable(program, node):
        why = "it comes from a callback, an effect or a generator that must not run twice"
        return why, "move that out of the step, or make its result smaller"
    if node.name == "while":
        return "a loop carries it", "use fewer steps or a smaller carry, or jax.checkpoint the loop"
    if node.name == MANUAL:
        return "it leaves a shard_map", "compute the loss inside that shard_map"
    return "one op needs all of it at once", _SMALLER
