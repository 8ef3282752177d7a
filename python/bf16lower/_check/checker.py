"""The check on a function's first call: when it is due, whether it can run, and what follows."""

import dataclasses
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from bf16lower._check.devices import Devices
from bf16lower._check.diagnosis import Diagnosis, diagnose
from bf16lower._check.judging import Judge
from bf16lower._check.trials import Run, Trials
from bf16lower._check.variants import variant_of
from bf16lower._check.watching import Watch, state_numbers
from bf16lower._jitting.forms import Forms
from bf16lower._lowering.fallback import STAGE
from bf16lower._lowering.listeners import announce
from bf16lower._warnings import PrecisionWarning, warn
from bf16lower_passes.decisions import Decision
from bf16lower_passes.policy import Policy
from bf16lower_passes.report import Report
from bf16lower_passes.verdicts import Verdict

# f32 may take three times as long, and the check is to add about a minute at most.
LONGEST_CALL_SECONDS = 20.0
LONGEST_SEARCHED_CALL_SECONDS = 2.0
# The compiler's plan leaves out scratch space and fragmentation.
_USABLE_SHARE = 0.8

Call = Callable[[Sequence[Any], dict[str, Any]], Any]


class _CannotCheck(Exception):
    """Its message completes "not checked: "."""


@dataclass(frozen=True)
class _Outcome:
    """How the check of one variant went, for the report."""

    line: str = ""
    findings: tuple[Decision, ...] = ()
    is_final: bool = True  # Not after it has raised: then the next call must raise too.

    @property
    def is_wrong(self) -> bool:
        return any(each.code == "check" for each in self.findings)


class Checker:
    """What is known of one function under one policy, whoever has decorated it.

    Attributes:
        repaired: the policy that replaces this one, once a repair has found one.
        state: the same for `state=`.
        repairs: how many there have been.
        watch: follows the arguments that may be state, while that lasts.
    """

    def __init__(self) -> None:
        self._outcomes: dict[Hashable, _Outcome] = {}  # By variant.
        self.repaired: Policy | None = None
        self.state: tuple[int, ...] | None = None
        self.repairs = 0
        self.watch: Watch | None = None
        self._lock = threading.RLock()

    @property
    def has_begun(self) -> bool:
        """Whether a call that rounds anything has been made."""
        return bool(self._outcomes)

    def has_checked(self, forms: Forms, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        outcome = self._outcomes.get(self._variant(forms, args, kwargs))
        return outcome is not None and outcome.is_final

    def checked_call(self, trials: Trials, call: Call) -> Any:
        """Return what `call(args, kwargs)` returns, or what the repaired function does."""
        with self._lock:
            if not self.has_begun and not (watch := Watch(trials)).is_over:
                self.watch = watch
            try:
                _prepare(trials)
            except _CannotCheck as obstacle:
                self._conclude(
                    trials, _Outcome(f"not checked: {obstacle}", self._outcome(trials).findings)
                )
                return call(trials.args, trials.kwargs)
            run = trials.run(call)
            return trials.commit(self._act_on(trials, run))

    def judge_watched(self, watch: Watch, trials: Trials, call: Call) -> Any:
        """Make the call that ends a watch, and act on what it shows."""
        run = trials.run(call)
        found = watch.judge(trials, run)
        if not found:
            return trials.commit(run)
        settings, first = trials.forms.settings, next(iter(found.values()))
        more = f" (and {len(found) - 1} more)" if len(found) > 1 else ""
        fault = (
            f"{settings.name}'s bf16 argument {first.path}{more} keeps coming back with a small "
            "change, so it is state, and rounding to nearest loses its updates"
        )
        numbers = state_numbers(trials, list(found))
        remedy = f"pass state={numbers} to precision_lower"
        if settings.is_unedited:
            remedy = 'keep it in f32, or use Policy(check="repair")'
        finding = {"source": first.source, "path": first.path, "code": "watched-state"}
        warning = Decision(STAGE, "warning", "", fault, remedy, **finding)  # type: ignore[arg-type]
        known = self._outcome(trials)
        self._conclude(trials, dataclasses.replace(known, findings=(*known.findings, warning)))
        if settings.policy.check == "repair":
            self.state, self.repairs = numbers, self.repairs + 1
        _tell(fault, remedy, settings.policy, is_repaired=settings.policy.check == "repair")
        return trials.commit(run)

    def check_now(self, trials: Trials) -> None:
        """The same on a run that leaves no trace."""
        with self._lock:
            try:
                _prepare(trials)
            except _CannotCheck as obstacle:
                name = trials.forms.settings.name
                raise ValueError(f"{name} cannot be checked: {obstacle}; use compare.") from None
            self._act_on(trials, trials.lowered().run(), is_asked=True)

    def completed(
        self, report: Report, forms: Forms, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Report:
        """`report`, with what the check found for such a call."""
        outcome = self._outcomes.get(self._variant(forms, args, kwargs))
        if outcome is None:
            return report
        decisions = report.decisions + outcome.findings
        return dataclasses.replace(report, check=outcome.line or report.check, decisions=decisions)

    def _act_on(
        self,
        trials: Trials,
        run: Run,
        is_asked: bool = False,
    ) -> Run:
        policy, devices = trials.forms.settings.policy, trials.devices
        known = _Outcome() if is_asked else self._outcome(trials)
        try:
            if not is_asked and devices.any(run.seconds > LONGEST_CALL_SECONDS):
                raise _CannotCheck(f"one call takes more than {LONGEST_CALL_SECONDS:.0f} s")
            judge = _judge(trials)
            worst = judge.worst(run)
            if worst is not None and worst.is_wrong:
                judge.ignore_chaos(trials.reference(perturb=True).run(), run)
                worst = judge.worst(run)
        except Exception as error:  # The caller has a result, whatever becomes of the check.
            self._conclude(trials, _Outcome(f"not checked: {_explain(error)}", known.findings))
            return run
        if worst is None or not worst.is_wrong:
            line = known.line if known.is_wrong else _all_is_well(judge, worst)
            self._conclude(trials, _Outcome(line, known.findings))
            return run
        if known.is_wrong and policy.check == "warn":  # It has been said once.
            return run
        is_quick = not devices.any(run.seconds > LONGEST_SEARCHED_CALL_SECONDS)
        found = _diagnosis(trials, judge, worst, is_quick or is_asked or policy.check == "repair")
        findings = (
            Decision(
                STAGE, "warning", "", found.fault, found.remedy, source=found.source, code="check"
            ),
        )
        if policy.check == "repair" and found.policy is not None:
            run = trials.under(policy=found.policy).lowered().run()
            self.repaired, self.repairs = found.policy, self.repairs + 1
            line = "checked against f32: it was wrong, and is repaired"
            self._conclude(trials, _Outcome(line, findings))
            _tell(found.fault, found.remedy, policy, is_repaired=True)
            return run
        is_final = policy.check != "raise"
        self._conclude(trials, _Outcome("checked against f32, and wrong", findings, is_final))
        _tell(found.fault, found.remedy, policy, is_repaired=False)
        return run

    def _variant(self, forms: Forms, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
        """Shapes count only after a repair, whose op numbers may not hold for them."""
        return variant_of(forms.arguments, args, kwargs, with_shapes=self.repaired is not None)

    def _outcome(self, trials: Trials) -> _Outcome:
        variant = self._variant(trials.forms, trials.args, trials.kwargs)
        return self._outcomes.get(variant, _Outcome())

    def _conclude(self, trials: Trials, outcome: _Outcome) -> None:
        call = trials.forms, trials.args, trials.kwargs
        self._outcomes[self._variant(*call)] = outcome
        announce(self.completed(trials.report, *call), replaces=trials.report)


def _tell(fault: str, remedy: str, policy: Policy, is_repaired: bool) -> None:
    advice = f"that is repaired; to make it permanent, {remedy}" if is_repaired else remedy
    message = f"{fault}. {advice[0].upper()}{advice[1:]}."
    if policy.check == "raise":
        raise PrecisionWarning(message)
    warn(message)


def _prepare(trials: Trials) -> None:
    if trials.lasting_effect is not None:
        raise _CannotCheck(trials.lasting_effect.reason)
    compiled = trials.lowering.compile()
    if trials.donated or trials.refs:
        copies = _bytes_on_a_device(trials.donated) + 2 * _bytes_on_a_device(trials.refs)
        _require_room(trials.devices, copies + _extra_bytes(compiled))


def _judge(trials: Trials) -> Judge:
    reference = trials.reference()
    _require_room(
        trials.devices, _bytes_on_a_device(trials.donated) + _extra_bytes(reference.compiled)
    )
    return Judge(trials, reference.run())


def _diagnosis(trials: Trials, judge: Judge, worst: Verdict, may_search: bool) -> Diagnosis:
    try:
        return diagnose(trials, judge, worst, may_search)
    except jax.errors.JaxRuntimeError:  # A search needs more memory than the check.
        return diagnose(trials, judge, worst, may_search=False)


def _require_room(devices: Devices, needed: int) -> None:
    if devices.any(needed > _USABLE_SHARE * devices.free_bytes()):
        raise _CannotCheck(f"f32 needs {needed / 2**20:,.0f} MiB more, and would not fit in memory")


def _extra_bytes(compiled: Any) -> int:
    used = compiled.memory_analysis()
    return int(used.temp_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes)


def _bytes_on_a_device(arrays: Sequence[Any]) -> int:
    shards = ((array.sharding.shard_shape(array.shape), array.dtype) for array in arrays)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shards)


def _explain(error: Exception) -> str:
    if isinstance(error, _CannotCheck):
        return str(error)
    return (
        f"its f32 form did not run ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
    )


def _all_is_well(judge: Judge, worst: Verdict | None) -> str:
    chaotic = ", ".join(sorted(judge.ignored)[:3]) + (", ..." if len(judge.ignored) > 3 else "")
    if worst is None and chaotic:
        return "not checked: it is chaotic, and f32 cannot repeat its own results"
    line = f"checked against f32, and has {worst.excess if worst else 0:.0%} of the allowed error"
    return line + (f"; {chaotic} is chaotic, and is not judged" if chaotic else "")
