"""Which calls of a function are checked or watched, and what follows from their verdicts."""

import contextlib
import dataclasses
import threading
from collections.abc import Hashable
from typing import Any

import jax

from bf16lower._check.calls import DirectCall, ReplayableCall
from bf16lower._check.checked_call import NOT_MADE, NOTHING_TO_JUDGE, CheckedCall, Judgment
from bf16lower._check.diagnosis import Diagnosis, blame_rewrites, diagnose, faulty_rewrites
from bf16lower._check.reference import Postponed, Unjudged
from bf16lower._check.schedule import NEVER, CheckHistory, Schedule
from bf16lower._check.watching import Stall, Watch, state_fault, suspects_of
from bf16lower._lowering.records import Status
from bf16lower._warnings import STAGE, PrecisionWarning, warn
from bf16lower_passes.decisions import Decision
from bf16lower_passes.exact import Rewrite

LONGEST_SEARCHED_CALL_SECONDS = 2.0
_FAULT = "check"  # The code of a finding that the result is wrong.
_REWRITTEN = "; to fit in memory, its reference is tiled or recomputed too"


class Checker:
    """Checks the signatures of one function under one policy, whoever has decorated it.

    Verdicts go into the signatures' records. Only what they all share is here.

    Attributes:
        repairs: the settings that repairs have changed. Each repair makes a new dict.
        calls_left: until a call must come to `count`, counting that one. The others take 1 off.
    """

    def __init__(self) -> None:
        self.repairs: dict[str, Any] = {}
        self.calls_left = self._granted = NEVER
        self._lock = threading.Lock()
        # By the processes that make the calls. Each of them must count the same ones.
        self._schedules: dict[Hashable, Schedule] = {}
        # A record may be lost in one process of a job, as to `jax.clear_caches`, and these are not.
        self._shared_histories: dict[Hashable, CheckHistory] = {}
        self._owed: set[CheckHistory] = set()  # Those that JAX has cached.
        self._watches: dict[Hashable, Watch] = {}  # By their suspects.
        self._remedies: dict[Hashable, Diagnosis] = {}  # That have been warned of.

    def count(self, call: ReplayableCall) -> None:
        """A call that JAX has not cached, or that `calls_left` has sent here."""
        with self._lock:
            self._settle()
            self._standing(call)[0].advance()
            self._settle()

    def is_due(self, call: ReplayableCall) -> bool:
        record = call.record
        if not record.is_checkable:
            return False
        schedule, history = self._standing(call)
        return record.is_being_checked or schedule.is_due(history)

    def checked_call(self, call: ReplayableCall) -> Any:
        """What the call returns, or what the repaired function does. Hold the record's lock."""
        record, (schedule, history) = call.record, self._standing(call)
        said, checked = (record.check, record.findings), CheckedCall(call, history)
        if not record.check:
            record.set_status(Status.UNCHECKED, "its first call has not ended")
        record.is_being_checked = True
        try:
            schedule.take(history)
            self._look_for_stalls(call, history)
            if call.lasting_effect is not None:
                self._conclude(call, Status.UNCHECKED, call.lasting_effect.reason)
                return call.make()
            if history.is_over:
                return call.make()
            if call.devices.any(not schedule.affords(history)):
                return checked.make()
            repaired = self._act_on(checked)
            return checked.make() if repaired is None else repaired.make()
        except KeyboardInterrupt:  # It may have had no verdict, so the next call is checked.
            history.is_over, history.is_owed = False, True
            self._owed.add(history)
            raise
        except BaseException:
            if checked.returned is NOT_MADE and not history.is_owed:
                history.calls -= 1
            raise
        finally:
            record.is_being_checked = False
            with self._lock:
                self._settle()
            if said != (record.check, record.findings):
                record.announce()

    def check_now(self, call: DirectCall) -> None:
        """Check a call whether or not it is due, in a dry run that has no side effects."""
        with call.record.lock:
            if effect := call.lasting_effect:
                name = call.settings.name
                raise ValueError(f"{name} cannot be checked: {effect.reason}; use compare.")
            schedule, history = self._standing(call)
            history.excess, history.is_over = None, False
            schedule.take(history)
            try:
                self._act_on(CheckedCall(call, history, is_asked=True))
            finally:
                with self._lock:
                    self._settle()
                call.record.announce()

    def watch(self, call: DirectCall) -> None:
        """Before a call. If that ends the watch, act on what it shows."""
        record, mode = call.record, call.settings.policy.check
        if found := record.watch.follow(call):
            finding, numbers = state_fault(call, found)
            record.findings += (finding,)
            record.announce()
            if is_repaired := mode == "repair" and bool(numbers):
                self.repairs = self.repairs | {"state": numbers}
            _tell(finding, mode, is_repaired)

    def _standing(self, call: ReplayableCall) -> tuple[Schedule, CheckHistory]:
        record = call.record
        if record.history is None:
            history, processes = CheckHistory(), None
            if jax.process_count() > 1 and call.devices.are_shared:
                avals, processes = (
                    tuple(map(str, call.jaxpr.in_avals)),
                    call.devices.processes,
                )
                key = call.settings.policy, call.static_part, avals, processes
                history = self._shared_histories.setdefault(key, history)
                if history.calls:
                    why = "a job checks each shape only once, and on schedule"
                    record.set_status(Status.UNCHECKED, why)
            period = call.settings.policy.check_every
            record.history = self._schedules.setdefault(processes, Schedule(period)), history
        return record.history  # type: ignore[no-any-return]

    def _settle(self) -> None:
        """Count the calls that went straight to JAX's cache, and say how many more may."""
        schedules = list(self._schedules.values())
        if schedules:
            schedules[0].calls += max(self._granted - self.calls_left, 0)
        is_plain = len(schedules) == 1 and not self._owed
        self.calls_left = self._granted = schedules[0].calls_left if is_plain else 0

    def _look_for_stalls(self, call: ReplayableCall, history: CheckHistory) -> None:
        if history.calls > 1 and not history.is_owed:
            history.stall = history.stall or Stall(call)
            if finding := history.stall.follow(call):
                call.record.findings += (finding,)
                _tell(finding, call.settings.policy.check, is_repaired=False)

    def _act_on(self, checked: CheckedCall) -> ReplayableCall | None:
        """Returns the repaired call, if that is to be made in place of this one."""
        call, (schedule, history) = checked.call, self._standing(checked.call)
        was_cached = history.excess is not None
        history.is_owed = False
        self._owed.discard(history)
        try:
            judgment = checked.judgment()
        except Unjudged as why:
            history.is_over = not isinstance(why, Postponed) and history.excess is None
            self._conclude(call, Status.UNCHECKED, str(why))
            return None
        schedule.charge(history, judgment.seconds)
        judge, worst = judgment.judge, judgment.worst
        if worst is None or not worst.is_wrong:
            history.sizes = judge.sizes
            if worst is not None and not judge.has_zero_update:
                history.excess = max(history.excess or 0, worst.excess)
            call.record.findings = _without_faults(call.record.findings)
            status, detail = _status_without_fault(judgment, history.excess)
            if status is Status.RIGHT and call.record.reference.is_rewritten:
                detail += _REWRITTEN
            self._conclude(call, status, detail)
            return None
        if call.settings.policy.check == "raise":
            history.is_owed = True
            self._owed.update([history] if was_cached else [])
        try:
            return self._mend(checked, judgment)
        except KeyboardInterrupt:  # A search takes long, and the verdict stands without it.
            with contextlib.suppress(PrecisionWarning):
                _tell(_finding(diagnose(call, judgment, None)), "warn", is_repaired=False)
            raise

    def _mend(self, checked: CheckedCall, judgment: Judgment) -> ReplayableCall | None:
        call, mode = checked.call, checked.call.settings.policy.check
        _, history = self._standing(call)
        assert judgment.worst is not None
        # Other shapes of one program go wrong alike, and one search and one warning serve them.
        kind = call.static_part, judgment.worst.path
        told = None if checked.is_asked or mode == "raise" else self._remedies.get(kind)
        told = None if told and told.policy and mode == "repair" else told
        seconds = min(history.seconds, judgment.seconds)
        is_quick = not call.devices.any(seconds > LONGEST_SEARCHED_CALL_SECONDS)
        may_search = told is None and (is_quick or checked.is_asked or mode == "repair")
        evidence, has_rewrites = None, bool(call.record.changes.rewrites)
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            evidence = checked.evidence(judgment.judge) if may_search or has_rewrites else None
        if evidence and (faulty := faulty_rewrites(*evidence, judgment.judge)):
            return self._turn_off(faulty, checked, judgment, evidence[0])
        found = diagnose(call, judgment, evidence if may_search else None)
        advice = told or found
        finding = _finding(dataclasses.replace(advice, fault=found.fault))
        repaired = None
        if mode == "repair" and found.policy is not None:
            repaired = self._repair(call, call, finding, policy=found.policy)
        else:
            self._conclude(call, Status.WRONG, fault=finding)
            history.is_over = mode != "raise"
        self._remedies[kind] = advice
        if told is None:
            _tell(finding, mode, is_repaired=repaired is not None)
        return repaired

    def _turn_off(
        self,
        faulty: frozenset[Rewrite],
        checked: CheckedCall,
        judgment: Judgment,
        stand_in: ReplayableCall,
    ) -> ReplayableCall | None:
        """If the call has consumed its arguments, only `stand_in` can be lowered anew."""
        call, spare = checked.call, checked.spare
        finding = _finding(blame_rewrites(call, judgment, faulty, is_redone=spare is not None))
        disabled = call.settings.disabled | faulty
        repaired = self._repair(call, spare or stand_in, finding, disabled=disabled)
        _tell(finding, call.settings.policy.check, is_repaired=False)
        return repaired if spare else None

    def _repair(
        self, wrong: ReplayableCall, call: ReplayableCall, finding: Decision, **changes: Any
    ) -> ReplayableCall:
        """`call` under other settings, which all later calls get."""
        repaired = call.under(**changes)
        schedule, history = self._standing(repaired)
        schedule.take(history)
        self._conclude(repaired, Status.REPAIRED, fault=finding)
        self.repairs = self.repairs | changes
        wrong.record.is_replaced = True
        repaired.record.announce()
        return repaired

    def _conclude(
        self,
        call: ReplayableCall,
        status: Status,
        detail: str = "",
        fault: Decision | None = None,
    ) -> None:
        record = call.record
        if fault is not None:
            record.findings = (*_without_faults(record.findings), fault)
        # Signatures that differ only in a batch's size pass the same state on to each other.
        if isinstance(call, DirectCall) and not record.watch and self._standing(call)[1].calls == 1:
            suspects = suspects_of(call)
            key = tuple(suspects.items())
            if key not in self._watches or self._watches[key].has_given_up:
                self._watches[key] = Watch(suspects)
            record.watch = self._watches[key]
        # A verdict stands until there is another.
        is_news = status is not Status.UNCHECKED or record.status is Status.UNCHECKED
        if fault or (record.changes and is_news):
            record.set_status(status, detail)


def _finding(found: Diagnosis) -> Decision:
    return Decision(
        STAGE, "warning", "", found.fault, found.remedy, source=found.source, code=_FAULT
    )


def _without_faults(findings: tuple[Decision, ...]) -> tuple[Decision, ...]:
    return tuple(each for each in findings if each.code != _FAULT)


def _status_without_fault(judgment: Judgment, excess: float | None) -> tuple[Status, str]:
    ignored = sorted(judgment.judge.ignored)
    chaotic = ", ".join(ignored[:3]) + (", ..." if len(ignored) > 3 else "")
    if excess is not None:
        unjudged = f"; {chaotic} is chaotic, and is not judged" if chaotic else ""
        return Status.RIGHT, f"has {excess:.0%} of the allowed error{unjudged}"
    if judgment.judge.has_zero_update:
        return Status.UNCHECKED, "its update is zero"
    if chaotic:
        return Status.UNCHECKED, "it is chaotic, and f32 cannot repeat its own results"
    return Status.UNCHECKED, NOTHING_TO_JUDGE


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
