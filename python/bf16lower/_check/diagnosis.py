"""Say what is to blame for a wrong result, and find a policy that makes it right."""

import contextlib
import dataclasses
from dataclasses import dataclass

from jax.errors import JaxRuntimeError

from bf16lower._check import blame
from bf16lower._check.search import KeepSearch
from bf16lower._check.trials import Trials
from bf16lower._check.watching import state_numbers
from bf16lower._lowering.marks import without_rounding
from bf16lower_passes.decisions import Decision, Source, whereabouts
from bf16lower_passes.judge import Judge
from bf16lower_passes.policy import Policy
from bf16lower_passes.verdicts import Verdict

# A remedy that only just meets the tolerance would fail on the next batch.
_MARGIN = 0.5
_MOST_NAMED_OPS = 8
_OP_NAMES = {"dot_general": "matmul", "dot": "matmul", "select": "factorization"}


@dataclass(frozen=True)
class Diagnosis:
    """Why a result is wrong, and what to do."""

    fault: str  # A sentence without its full stop.
    remedy: str
    source: Source | None = None
    policy: Policy | None = None  # One under which the result is right.


def diagnose(trials: Trials, judge: Judge, verdict: Verdict, may_search: bool) -> Diagnosis:
    """A search runs the function some dozens of times. Without one, the remedy is not tried out."""
    fault = f"{trials.forms.settings.name}'s {verdict.path} {verdict.fault}"
    with contextlib.suppress(JaxRuntimeError):  # A search needs more memory than the check.
        if may_search:
            return _search(trials, judge, verdict, fault)
    unrounded = without_rounding(trials.forms.settings.policy)
    return Diagnosis(fault, f"run `tune` on a smaller input, or use {_shown(unrounded)}")


def _search(trials: Trials, judge: Judge, verdict: Verdict, fault: str) -> Diagnosis:
    start = trials.forms.settings.policy
    unrounded = without_rounding(start)
    if trials.has_nested and _is_right(trials.under(spares_nested=True), judge):
        fault += ", from rounding in a decorated function inside it that has its own policy"
        return Diagnosis(fault, "call `.check` on that one, or give its policy to the outer one")
    maker = blame.first_non_finite(trials, judge) if verdict.is_spoiled else None
    if maker is not None:
        fault += f", first from the {_describe(maker)}"
    search = KeepSearch(trials, lambda run, _: judge.excess(run.results))
    policy = search.cheapest(_MARGIN) or search.cheapest(1)
    if policy is not None and search.culprit is not None:
        kind = "after rounding in" if maker else "mostly from rounding in"
        fault += f", {kind} the {_describe(search.culprit)}"
        is_long = len(policy.keep) - len(start.keep) > _MOST_NAMED_OPS
        if is_long and _is_right(trials.under(policy=unrounded), judge):
            advice = _shown(unrounded)
            remedy = f'use {advice}, or check="repair" to keep only the ops to blame in f32'
        else:
            remedy = f"keep that in f32 with {_shown(policy)}"
        return Diagnosis(fault, remedy, search.culprit.source, policy)
    remedy = "cast that line's operands to f32, or pass f32 arguments"
    updated = [n for n, path in enumerate(trials.paths) if path in trials.updated_arguments]
    settings = trials.forms.settings
    has_loop = trials.analyse(lambda program: any(node.is_carry for node in program.in_order()))
    if updated and has_loop and settings.state is None and not settings.is_unedited:
        numbers = state_numbers(trials, updated)
        if _is_right(trials.under(state=numbers), judge):
            remedy = f"pass state={numbers} to precision_lower"
    line = blame.worst_line(trials, judge)
    if line is None:
        remedy = 'use the policy "float32", and report this as a bug in bf16lower'
        return Diagnosis(fault, remedy, maker.source if maker else None)
    fault += f", mostly from the program's own 16-bit arithmetic{_at(line)}"
    return Diagnosis(fault, remedy, line.source)


def _is_right(trials: Trials, judge: Judge) -> bool:
    return judge.excess(trials.lowered().run().results) <= 1


def _describe(decision: Decision) -> str:
    op = decision.op.partition(" ")[0]
    return _OP_NAMES.get(op, op) + _at(decision)


def _at(decision: Decision) -> str:
    place = whereabouts(decision)
    return place and f" {'at' if decision.source else 'in'} {place}"


def _shown(policy: Policy) -> str:
    """As code to write. With the fault mended, there is no need to go on repairing."""
    return repr(dataclasses.replace(policy, check="warn") if policy.check == "repair" else policy)
