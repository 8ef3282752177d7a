"""A call that is checked or watched: whether the check can run, and what follows from it."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from bf16lower._check.diagnosis import Diagnosis, diagnose
from bf16lower._check.trials import Run, Trials
from bf16lower._check.watching import Watch, state_fault, suspects_of
from bf16lower._jitting.jit_options import by_name
from bf16lower._lowering.fitting import counted_sizes
from bf16lower._lowering.records import Record
from bf16lower._warnings import STAGE, PrecisionWarning, warn
from bf16lower_passes.decisions import Decision
from bf16lower_passes.judge import Judge
from bf16lower_passes.verdicts import Verdict

# f32 may take three times as long, and the check is to add about a minute at most.
LONGEST_CALL_SECONDS = 20.0
LONGEST_SEARCHED_CALL_SECONDS = 2.0
# The compiler's plan leaves out scratch space and fragmentation.
_USABLE_SHARE = 0.8
_FAULT = "check"  # The code of a finding that the result is wrong.


class Checker:
    """Checks the signatures of one function under one policy, whoever has decorated it.

    Verdicts go into the signatures' records. Only what they all share is here.

    Attributes:
        repairs: the settings that repairs have changed. Each repair makes a new dict.
        calls_left: until `check_every` asks for a check, counting the call that gets it.
    """

    def __init__(self) -> None:
        self.repairs: dict[str, Any] = {}
        self.calls_left = math.inf
        self._watches: dict[Hashable, Watch] = {}  # By their suspects.
        self._remedies: dict[Hashable, Diagnosis] = {}  # That have been warned of.
        self._met_together: set[Hashable] = set()  # The calls that several processes have checked.

    def is_due(self, record: Record) -> bool:
        return record.is_checkable and (not record.has_verdict or self.calls_left <= 0)

    def checked_call(self, trials: Trials) -> Any:
        """What the call returns, or what the repaired function does. Hold the record's lock."""
        record = trials.record
        record.check = record.check or "not checked: its first call has not ended"
        record.is_being_checked = True
        try:
            if obstacle := self._risk_of_hanging(trials) or _obstacle(trials):
                self._conclude(trials, f"not checked: {obstacle}")
                return trials.make()
            return trials.commit(self._act_on(trials, trials.run(trials.make)))
        finally:
            record.is_being_checked = False
            record.announce()

    def check_now(self, trials: Trials) -> None:
        """The same, on a run that leaves no trace."""
        with trials.record.lock:
            if obstacle := _obstacle(trials):
                name = trials.forms.settings.name
                raise ValueError(f"{name} cannot be checked: {obstacle}; use compare.")
            try:
                self._act_on(trials, trials.lowered().run(), is_asked=True)
            finally:
                trials.record.announce()

    def watched_call(self, trials: Trials) -> Any:
        """Make the call, and if that ends the watch, act on what it shows."""
        record, policy = trials.record, trials.forms.settings.policy
        if not record.watch.is_due(trials.leaves):
            return trials.make()
        run = trials.run(trials.make)
        if found := record.watch.judge(trials, run):
            finding, numbers = state_fault(trials, found)
            record.findings += (finding,)
            record.announce()
            if policy.check == "repair":
                self.repairs = self.repairs | {"state": numbers}
            _tell(finding, policy.check, is_repaired=policy.check == "repair")
        return trials.commit(run)

    def _act_on(self, trials: Trials, run: Run, is_asked: bool = False) -> Run:
        record, mode = trials.record, trials.forms.settings.policy.check
        if not (record.rounds or is_asked):  # XLA has refused our module.
            return run
        was_wrong = not is_asked and any(each.code == _FAULT for each in record.findings)
        judged = _judged(trials, run, is_asked)
        if isinstance(judged, str):
            self._conclude(trials, f"not checked: {judged}")
            return run
        judge, worst = judged
        if is_asked:
            record.findings = tuple(each for each in record.findings if each.code != _FAULT)
        if worst is None or not worst.is_wrong or (was_wrong and mode == "warn"):
            self._conclude(trials, record.check if was_wrong else _all_is_well(judge, worst))
            return run
        # Other shapes of one program go wrong alike, and one search and one warning serve them.
        kind = _static_part(trials), worst.path
        told = None if is_asked or mode == "raise" else self._remedies.get(kind)
        told = None if told and told.policy and mode == "repair" else told
        is_quick = not trials.devices.any(run.seconds > LONGEST_SEARCHED_CALL_SECONDS)
        may_search = told is None and (is_quick or is_asked or mode == "repair")
        found = diagnose(trials, judge, worst, may_search)
        advice = self._remedies[kind] = told or found
        finding = Decision(
            STAGE, "warning", "", found.fault, advice.remedy, source=advice.source, code=_FAULT
        )
        if is_repaired := mode == "repair" and found.policy is not None:
            repaired = trials.under(policy=found.policy)
            run = repaired.lowered().run()
            self._conclude(repaired, "checked against f32: it was wrong, and is repaired", finding)
            self.repairs = self.repairs | {"policy": found.policy}
            record.is_replaced = True
            repaired.record.announce()
        else:
            self._conclude(trials, "checked against f32, and wrong", finding)
            record.has_verdict = mode != "raise"
        if told is None:
            _tell(finding, mode, is_repaired)
        return run

    def _conclude(self, trials: Trials, line: str, fault: Decision | None = None) -> None:
        record, policy = trials.record, trials.forms.settings.policy
        if fault is not None:
            record.findings = (*(each for each in record.findings if each.code != _FAULT), fault)
        # Signatures that differ only in a batch's size pass the same state on to each other.
        if record.watch is None and (suspects := suspects_of(trials)):
            key = tuple(suspects.items())
            if key not in self._watches or self._watches[key].has_given_up:
                self._watches[key] = Watch(suspects)
            record.watch = self._watches[key]
        self.calls_left = (policy.check != "off" and policy.check_every) or math.inf
        record.check, record.has_verdict = line, True

    def _risk_of_hanging(self, trials: Trials) -> str:
        """One process of a job may have lost a record, as to `jax.clear_caches`. If it checked
        again, it would wait for the others for ever."""
        if not trials.devices.are_shared or self.calls_left <= 0:
            return ""
        avals = tuple(map(str, trials.traced.jaxpr.in_avals))
        call = trials.forms.settings.policy, _static_part(trials), avals
        is_known, is_raising = call in self._met_together, bool(trials.record.findings)
        self._met_together.add(call)
        return "a job checks each shape only once" if is_known and not is_raising else ""


def _static_part(trials: Trials) -> Hashable:
    """A call's static arguments and the tree of the others, as text that keeps nothing alive."""
    dynamic = trials.forms.arguments.dynamic(trials.args, trials.kwargs)
    given = by_name(trials.args, trials.kwargs).items()
    static = repr([(name, value) for name, value in given if name not in dynamic])
    return static, str(jax.tree.structure(list(dynamic.values())))


def _obstacle(trials: Trials) -> str:
    """Why the call cannot be made on copies, if it cannot."""
    if trials.lasting_effect is not None:
        return trials.lasting_effect.reason
    if not (trials.donated or trials.refs):
        return ""
    return _lack_of_room(trials, trials.lowering.compile(), [*trials.donated, *2 * trials.refs])


def _judged(trials: Trials, run: Run, is_asked: bool) -> tuple[Judge, Verdict | None] | str:
    """The judge and its worst verdict on `run`, or why there is none."""
    try:
        if not is_asked and trials.devices.any(run.seconds > LONGEST_CALL_SECONDS):
            return f"one call takes more than {LONGEST_CALL_SECONDS:.0f} s"
        reference = trials.reference()
        if lack := _lack_of_room(trials, reference.compiled, trials.donated):
            return lack
        judge = trials.judge_by(reference.run())
        worst = judge.worst(run.results)
        if worst is not None and worst.is_wrong:
            judge.ignore_chaos(trials.reference(perturb=True).run().results, run.results)
            worst = judge.worst(run.results)
        return judge, worst
    except Exception as error:  # The caller has a result, whatever becomes of the check.
        cause = " ".join(str(error).split())[:200]
        return f"its f32 form did not run ({type(error).__name__}: {cause})"


def _lack_of_room(trials: Trials, compiled: Any, copied: Sequence[Any]) -> str:
    used = compiled.memory_analysis()
    needed = sum(counted_sizes(used)) - used.argument_size_in_bytes
    needed += sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in copied)
    if not trials.devices.any(needed > _USABLE_SHARE * trials.devices.free_bytes()):
        return ""
    return f"f32 needs {needed / 2**20:,.0f} MiB more, and would not fit in memory"


def _all_is_well(judge: Judge, worst: Verdict | None) -> str:
    chaotic = ", ".join(sorted(judge.ignored)[:3]) + (", ..." if len(judge.ignored) > 3 else "")
    if worst is None and chaotic:
        return "not checked: it is chaotic, and f32 cannot repeat its own results"
    line = f"checked against f32, and has {worst.excess if worst else 0:.0%} of the allowed error"
    return line + (f"; {chaotic} is chaotic, and is not judged" if chaotic else "")


def _tell(finding: Decision, mode: str, is_repaired: bool) -> None:
    advice = (
        f"that is repaired; to make it permanent, {finding.remedy}"
        if is_repaired
        else finding.remedy
    )
    message = f"{finding.reason}. {advice[0].upper()}{advice[1:]}."
    if mode == "raise":
        raise PrecisionWarning(message)
    warn(message)
