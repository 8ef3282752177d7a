"""Say what is to blame for a wrong result, and find a policy that makes it right."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
from dataclasses import dataclass

from jax.errors import JaxRuntimeError

from bf16lower._check.calls import DirectCall, ReplayableCall
from bf16lower._check.checked_call import Judgment
from bf16lower._check.keep_search import KeepSearch
from bf16lower._check.reference import USABLE_SHARE
from bf16lower._check.watching import state_numbers, updated_leaves
from bf16lower._lowering.marks import without_rounding
from bf16lower_passes.check.gaps import Verdict
from bf16lower_passes.check.gates import GateLines, GateNans
from bf16lower_passes.check.judge import Judge
from bf16lower_passes.decisions import REPORT_A_BUG, Decision, Source, whereabouts
from bf16lower_passes.declarations import Pass
from bf16lower_passes.exact import Rewrite
from bf16lower_passes.policy import MEAN_SUFFIX, Policy

# A remedy that only just meets the tolerance would fail on the next batch.
_MARGIN = 0.5
_MOST_NAMED_OPS = 8
_FEWEST_FLOPS_FOR_MEANS = 2**26  # A smaller matmul is as quick in f32.
_AS_WRITTEN = f'use the policy "float32", and {REPORT_A_BUG}'
_OP_NAMES = {"dot_general": "matmul", "dot": "matmul", "select": "factorization"}


@dataclass(frozen=True)
class Diagnosis:
    """Why a result is wrong, and what to do."""

    fault: str  # A sentence without its full stop.
    remedy: str
    source: Source | None = None
    policy: Policy | None = None  # One under which the result is right.


def diagnose(
    call: ReplayableCall, judgment: Judgment, evidence: tuple[ReplayableCall, Judge] | None
) -> Diagnosis:
    """A search tries out the call in `evidence` some dozens of times. Without one, the remedy is
    not tried out."""
    verdict, unrounded = judgment.worst, without_rounding(call.settings.policy)
    assert verdict is not None
    fault = f"{call.settings.name}'s {verdict.path} {verdict.fault}"
    if call.record.reference.is_exact:
        return Diagnosis(f"{fault}, although nothing is rounded", _AS_WRITTEN)
    if dtype := judgment.judge.too_coarse_dtype(judgment.results, verdict):
        remedy = "compute and return it in f32, as by passing f32 arguments"
        return Diagnosis(f"{fault}, since {dtype} cannot hold that", remedy)
    remedy = f"call `.check` on a smaller input to find the op, or use {_shown(unrounded)}"
    if evidence is not None:
        tried, judge = evidence
        with contextlib.suppress(JaxRuntimeError):  # A search needs more memory than the check.
            if not isinstance(tried, DirectCall):  # Its ops have other numbers than `keep` knows.
                if _is_right(tried.under(policy=unrounded), judge):
                    remedy = f"decorate the function that transforms it, or use {_shown(unrounded)}"
                    return Diagnosis(fault, remedy, policy=unrounded)
                return Diagnosis(
                    fault, "decorate the function that transforms it, to find the line"
                )
            if judge is judgment.judge or not _is_right(tried, judge):
                return _search(tried, judge, verdict, fault)
            fault += ", although the same call is right from the state that it returned"
            remedy = f"if the loss falls as in f32, raise the tolerance; or use {_shown(unrounded)}"
    return Diagnosis(fault, remedy)


def blame_rewrites(
    call: ReplayableCall, judgment: Judgment, faulty: frozenset[Rewrite], is_redone: bool
) -> Diagnosis:
    """For a result that is right without the `faulty` rewrites."""
    verdict = judgment.worst
    assert verdict is not None
    names = ", ".join(each for each in Rewrite if each in faulty & call.record.changes.rewrites)
    which = "this call has the right result" if is_redone else "only later calls are right"
    return Diagnosis(
        f"{call.settings.name}'s {verdict.path} {verdict.fault}, from a fault in bf16lower's "
        f"rewriting ({names}). That is now turned off for this function, and {which}",
        f"please {REPORT_A_BUG}",
    )


def _search(call: DirectCall, judge: Judge, verdict: Verdict, fault: str) -> Diagnosis:
    start = call.settings.policy
    unrounded = without_rounding(start)
    if call.has_nested and _is_right(call.under(spares_nested=True), judge):
        fault += ", from rounding in a decorated function inside it that has its own policy"
        return Diagnosis(fault, "call `.check` on that one, or give its policy to the outer one")
    maker = first_non_finite(call, judge) if verdict.is_spoiled else None
    if maker is not None:
        fault += f", first from the {_describe(maker)}"
    search = KeepSearch(call, lambda results, _: judge.excess(results))
    policy = search.cheapest(_MARGIN) or search.cheapest(1)
    if policy is not None and search.culprit is not None:
        policy = _with_means(call, judge, policy, search.kept_by(policy))
        kind = "after rounding in" if maker else "mostly from rounding in"
        fault += f", {kind} the {_describe(search.culprit)}"
        is_long = len(policy.keep) - len(start.keep) > _MOST_NAMED_OPS
        if is_long and start.check != "repair" and _is_right(call.under(policy=unrounded), judge):
            advice = _shown(unrounded)
            remedy = f'use {advice}, or check="repair" to keep only the ops to blame in f32'
        else:
            remedy = f"keep that in f32 with {_shown(policy)}"
        return Diagnosis(fault, remedy, search.culprit.source, policy)
    remedy = "cast that line's operands to f32, or pass f32 arguments"
    updated = list(updated_leaves(call))
    settings = call.settings
    has_loop = call.analyse(lambda program: any(node.is_carry for node in program.in_order()))
    if updated and has_loop and settings.state is None and not settings.is_unedited:
        numbers = state_numbers(call, updated)
        if _is_right(call.under(state=numbers), judge):
            remedy = f"pass state={numbers} to precision_lower"
    line = worst_line(call, judge)
    if line is None:
        return Diagnosis(fault, _AS_WRITTEN, maker.source if maker else None)
    fault += f", mostly from the program's own 16-bit arithmetic{_at(line)}"
    return Diagnosis(fault, remedy, line.source)


def _with_means(call: DirectCall, judge: Judge, policy: Policy, kept: list[Decision]) -> Policy:
    """If it is enough, keep only the operands' means of the large matmuls in `kept`."""
    large = {e.id for e in kept if e.op == "dot_general" and e.flops >= _FEWEST_FLOPS_FOR_MEANS}
    keep = [entry + MEAN_SUFFIX if entry in large else entry for entry in policy.keep]
    cheaper = dataclasses.replace(policy, keep=keep)
    is_enough = large and judge.excess(call.under(policy=cheaper).lowered()()) <= _MARGIN
    return cheaper if is_enough else policy


def _is_right(call: ReplayableCall, judge: Judge) -> bool:
    return judge.excess(call.lowered()()) <= 1


def _describe(decision: Decision) -> str:
    op = decision.op.partition(" ")[0]
    return _OP_NAMES.get(op, op) + _at(decision)


def _at(decision: Decision) -> str:
    place = whereabouts(decision)
    return place and f" {'at' if decision.source else 'in'} {place}"


def _shown(policy: Policy) -> str:
    """As code to write. With the fault mended, there is no need to go on repairing."""
    return repr(dataclasses.replace(policy, check="warn") if policy.check == "repair" else policy)


# Find the source line behind a wrong result. Each search compiles once, and bisects.


def worst_line(call: DirectCall, judge: Judge) -> Decision | None:
    """The line whose 16-bit values give the most error. None if it is wrong without them too."""
    # Stochastic rounding and the wire round by integer ops, which no switch reaches.
    policy = dataclasses.replace(call.settings.policy, rounding="nearest", collectives=False)
    run, decisions = call.switched(2, policy=policy, probe=GateLines())
    lines = _of(GateLines, decisions)
    if not lines or judge.excess(run([0, 0])) > 1:
        return None
    start, stop = 0, len(lines)
    while stop - start > 1:
        middle = (start + stop) // 2
        halves = (start, middle), (middle, stop)
        start, stop = max(halves, key=lambda half: judge.excess(run(half)))
    return lines[start]


def first_non_finite(call: DirectCall, judge: Judge) -> Decision | None:
    """The first op that makes a NaN or an infinity which reaches a result."""
    run, decisions = call.switched(2, probe=GateNans())
    ops = _of(GateNans, decisions)

    def is_spoiled(count: int) -> bool:
        return any(v.is_spoiled for v in judge.verdicts(run([0, count])))

    count = bisect.bisect_left(range(len(ops) + 1), True, key=is_spoiled)
    return ops[count - 1] if 0 < count <= len(ops) else None


def _of(probe: type[Pass], decisions: tuple[Decision, ...]) -> list[Decision]:
    return [decision for decision in decisions if decision.stage == probe.flag()]


# Find the exact rewrite that has made a result wrong. That is a bug of ours.


def faulty_rewrites(call: ReplayableCall, judge: Judge, first: Judge) -> frozenset[Rewrite]:
    """The rewrites to turn off: one if that is enough, or else all. None if rounding is at fault.

    `call` is known to be wrong only if its `judge` is the `first`, which gave the verdict.
    """
    changes, everything = call.record.changes, frozenset(Rewrite)

    def is_right_without(rewrites: frozenset[Rewrite]) -> bool:
        return _fits_and_is_right(call.under(disabled=call.settings.disabled | rewrites), judge)

    if not changes.rewrites or (judge is not first and _fits_and_is_right(call, judge)):
        return frozenset()
    if not changes.are_exact:
        unrounded = call.under(policy=without_rounding(call.settings.policy))
        if not is_right_without(everything) or _fits_and_is_right(unrounded, judge):
            return frozenset()
    each_alone = (frozenset([each]) for each in Rewrite if each in changes.rewrites)
    return next(filter(is_right_without, (*each_alone, everything)), frozenset())


def _fits_and_is_right(call: ReplayableCall, judge: Judge) -> bool:
    """A program that would not fit in memory is not run, and is no remedy."""
    memory, free = call.record.report.memory, USABLE_SHARE * call.devices.free_bytes()
    if not call.devices.any(memory is not None and memory.temporaries > free):
        with contextlib.suppress(JaxRuntimeError):
            return _is_right(call, judge)
    return False
