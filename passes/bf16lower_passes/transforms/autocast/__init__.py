"""--bf16-autocast: narrow the operands of matmuls and convolutions, and accumulate in f32."""

from dataclasses import dataclass

from bf16lower_passes.analysis.program import Keep, Program
from bf16lower_passes.analysis.sharding_propagation import has_free_axes
from bf16lower_passes.decisions import Action
from bf16lower_passes.declarations import Autocast
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import HALF, Role
from bf16lower_passes.ir.replica_groups import device_counts
from bf16lower_passes.rewrites.fold_transpose import absorb_transpose
from bf16lower_passes.rewrites.retype import LEGAL_MARK, is_edge
from bf16lower_passes.sensitivity.guards import Guards
from bf16lower_passes.targets import ACCELERATORS
from bf16lower_passes.transforms.autocast.activations import Activations
from bf16lower_passes.transforms.autocast.cost_model import reason_not_to_narrow
from bf16lower_passes.transforms.autocast.narrowing import narrow_operands
from bf16lower_passes.transforms.autocast.rematerialize import rebuild_saved

SHORTEST_CONTRACTION = 8
OPERAND_DTYPES = {"bfloat16": "bf16", "float16": "f16"}


@dataclass(frozen=True)
class Verdict:
    action: Action
    reason: str
    remedy: str = ""
    needs_every_bit: bool = False


def run(program: Program, options: Autocast) -> None:
    keep = Keep(program, options.keep)
    verdicts = _decide(program, options, keep)
    for node, verdict in verdicts.items():
        is_unset = verdict.needs_every_bit and not contraction.asks_for_precision(node)
        if is_unset and options.target in ACCELERATORS:
            # There, a default f32 matmul would round its operands by itself.
            program.set_attribute(node, "precision_config", contraction.highest_precision(node))
    narrowed = [
        absorb_transpose(program, node)
        for node, verdict in verdicts.items()
        if verdict.action == "narrowed"
    ]
    if narrowed:
        narrow_operands(program, narrowed, OPERAND_DTYPES[options.compute])
    # A float16 result could overflow.
    if options.compute == "bfloat16" and options.matmul != "off":
        exact = {node for node, verdict in verdicts.items() if verdict.needs_every_bit}
        _shrink_activations(program, narrowed, exact, options, keep)


def _shrink_activations(
    program: Program, narrowed: list[Node], exact: set[Node], options: Autocast, keep: Keep
) -> None:
    results = [node.output for node in program.with_role(Role.CONTRACTION)]
    stored = [result for result in results if result.dtype == "bf16"]
    if any(map(is_edge, program.with_role(Role.CAST))):
        stored = []  # The passes have run before, and what they widened is not worth rebuilding.
    if narrowed and not _has_unseen_sums(program, options):
        activations = Activations(program, dict.fromkeys(narrowed), exact, keep, options.target)
        activations.narrow_stacks()
        stored += activations.round_results()
    rebuild_saved(program, stored, keep, operands_too=options.target == "gpu")


def _has_unseen_sums(program: Program, options: Autocast) -> bool:
    """Whether XLA might add up the devices' parts of a bf16 result in bf16."""
    if device_counts(program.module)[1] == 1:
        return False
    caller = program.caller
    if caller is not None and (caller.hides_shardings or caller.manual_axes):
        return caller.hides_shardings
    return not options.collectives and has_free_axes(program)


def _decide(program: Program, options: Autocast, keep: Keep) -> dict[Node, Verdict]:
    """Judge and record each contraction, without changing any."""
    verdicts = {}
    for node in program.with_role(Role.CONTRACTION, Role.KERNEL):
        if keep.is_settled(node):
            continue
        if node.role is Role.KERNEL:
            target = node.attribute("call_target_name").value
            program.record("kept", node, "a custom kernel keeps the dtypes that it has", op=target)
            continue
        verdict = verdicts[node] = _judge(program, node, options, keep)
        trips, is_guess = program.scalars.trips(node.block)
        program.record(
            verdict.action,
            node,
            verdict.reason,
            remedy=verdict.remedy,
            flops=contraction.extent(node, dynamic_size=1).flops * trips,
            estimated=is_guess or not all(value.is_static for value in node.inputs),
        )
    return verdicts


def _judge(program: Program, node: Node, options: Autocast, keep: Keep) -> Verdict:
    dtypes = {value.dtype for value in node.inputs[:2]}
    named = " and ".join(sorted(dtypes))
    if all(dtype in HALF or dtype.startswith(("f8", "f6", "f4")) for dtype in dtypes):
        return Verdict("already-narrow", f"its operands are {named} as written")
    if node.attribute(LEGAL_MARK) is not None:
        return Verdict("already-narrow", "its operands are rounded, and widened again for a CPU")
    if not dtypes <= HALF | {"f32"} or node.output.dtype not in HALF | {"f32"}:
        return Verdict("kept", f"its operands are {named}, and only f32 is narrowed")
    if contraction.asks_for_precision(node):
        reason, remedy = "the program asks for its precision", "drop its precision setting"
        return Verdict("kept", reason, remedy, needs_every_bit=True)
    if options.matmul == "off" or options.compute == "float32":
        return Verdict("kept", "the policy narrows no matmul", "use the default policy")
    if reason := keep.reason(node):
        return Verdict("kept", reason, "take it out of keep or keep_f32", needs_every_bit=True)
    if reason := program.analysis(Guards).reason(node):
        remedy = "cast its operands yourself if 8 bits are enough"
        return Verdict("kept", reason, remedy, needs_every_bit=True)
    size = contraction.extent(node)
    if size.k < SHORTEST_CONTRACTION or not size.flops:
        return Verdict("kept", "its contraction is too short to gain")
    if options.matmul == "auto":
        if options.compute == "float16" and options.target not in ACCELERATORS:
            reason = "XLA's CPU matmuls are no faster in float16"
        else:
            reason = reason_not_to_narrow(node, options.target)
        if reason:
            return Verdict("kept", reason, 'Policy(matmul="all") narrows it anyway')
    return Verdict("narrowed", f"{options.compute} operands, with f32 accumulation")
