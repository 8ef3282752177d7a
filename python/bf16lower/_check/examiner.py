"""One signature's f32 reference. It is compiled once, and gives each checked call a judge."""

from collections.abc import Mapping, Sequence
from typing import Any

from bf16lower import _compat
from bf16lower._check.effort import estimated_seconds, options_for_one_run
from bf16lower._check.sampling import Probe
from bf16lower._check.subject import Subject
from bf16lower._lowering.fitting import counted_sizes, memory_analysis
from bf16lower._lowering.target import options_for_barriers
from bf16lower_passes.analysis.host_memory import host_values
from bf16lower_passes.analysis.program import Caller, Program
from bf16lower_passes.budgets import Budget
from bf16lower_passes.decisions import ONEDNN, PACED
from bf16lower_passes.declarations import Convolutions, FitMemory, Pass
from bf16lower_passes.judging import Digest, Expected, Judge
from bf16lower_passes.judging.gaps import is_inexact
from bf16lower_passes.pipeline import Outcome, run_passes
from bf16lower_passes.transforms.reference import Reference

# The compiler's plan leaves out scratch space and fragmentation.
_USABLE_SHARE = 0.8
# What the reference may take, as a multiple of the lowered program's memory, and on top of that.
_MEMORY_SHARE, _MEMORY_SLACK = 1.1, 2**26


class Unjudged(Exception):
    """Says why the reference cannot be run."""


class Postponed(Unjudged):
    """The same, where a later call may fare better."""


class Examiner:
    """It keeps none of a call's arguments.

    Attributes:
        kinds: of the results that are judged.
        has_work: whether any of them could be wrong, if only by a NaN.
        estimate: the seconds that a call may take, and whether a loop's trips are only guessed.
    """

    def __init__(self, subject: Subject) -> None:
        self._sampling, devices = subject.sampling, subject.devices
        kinds, names = subject.kinds(), subject.result_names()
        names += [(f"ref {number}", None) for number in range(len(kinds) - len(names))]
        self.kinds = [kinds[number] for number in self._sampling.shapes]
        self._names = [names[number] for number in self._sampling.shapes]
        avals = _compat.result_avals(subject.computation)
        has_floats = any(is_inexact(avals[number].dtype) for number in self._sampling.shapes)
        self.has_work = has_floats or any(kind.measure != "none" for kind in self.kinds)
        wanted = {argument.number for kind in self.kinds for argument in kind.arguments}
        self._arguments = sorted(wanted - subject.analyse(_arguments_on_the_host))
        self._uses_float16 = subject.uses_float16
        self.estimate = subject.analyse(lambda program: estimated_seconds(program, devices))
        self._options = subject.analyse(lambda p: options_for_one_run(p, devices.platform) or {})
        self._budget = _budget_for(subject)
        self._reference: tuple[Probe, int] | None = None  # With the bytes that it needs.
        self._failure = ""

    def prepare(self, subject: Subject) -> None:
        """Compile the reference, if that is yet to do, so that it fits what is free now."""
        devices = subject.devices
        is_short = devices.any(self._budget == "min" or bool(self._lack(subject)))
        if is_short and self._budget not in ("min", "off"):
            self._budget, self._reference, self._failure = "min", None, ""
        if devices.any(bool(lack := self._lack(subject))):
            raise Postponed(lack or "its f32 form cannot run in another process")

    def judge(self, subject: Subject, earlier: Mapping[int, float]) -> Judge:
        """Run the reference, once it is prepared."""
        assert self._reference is not None
        digests, samples = self._sampling.read(self._reference[0](subject.inputs))
        olds, report = dict(zip(self._arguments, samples, strict=True)), subject.record.report
        rounded, rounding = set(report.state), subject.settings.policy.rounding
        expected = []
        for (path, family), value, kind in zip(self._names, digests, self.kinds, strict=True):
            given = tuple(olds[each.number] for each in kind.arguments if each.number in olds)
            is_state = kind.is_state or any(each.path in rounded for each in kind.arguments)
            is_stochastic = is_state or rounding == "stochastic" or bool(subject.settings.state)
            expected.append(Expected(path, value, kind, given, family, is_stochastic))
        return Judge(expected, subject.settings.policy.tolerance, self._uses_float16, earlier)

    def perturbed(self, subject: Subject) -> list[Digest]:
        """What the reference gives from inputs that differ in their last few bits."""
        probe, _ = self._compiled(subject, perturb=True)
        return self._sampling.read(probe(subject.inputs))[0]

    def _lack(self, subject: Subject) -> str:
        if not (self._reference or self._failure):
            try:
                self._reference = self._compiled(subject, perturb=False)
            except Exception as error:  # The other processes must hear of it too.
                self._failure = did_not_run(error)
        if self._reference is None:
            return self._failure
        if (needed := self._reference[1]) <= _USABLE_SHARE * subject.devices.free_bytes():
            return ""
        return f"f32 needs {needed / 2**20:,.0f} MiB more, and would not fit in memory"

    def _compiled(self, subject: Subject, perturb: bool) -> tuple[Probe, int]:
        if subject.has_nested:
            subject = subject.under(spares_nested=True)
        sampler = subject.sampler(self._arguments, unrounded=True)
        outcome = in_f32(subject, [Reference(perturb), sampler], self._budget)
        is_paced = any(each.code == PACED for each in outcome.decisions)
        options = self._options | (
            options_for_barriers(subject.devices.platform) if is_paced else {}
        )
        probe = Probe(subject.computation, outcome.module, options)
        if (used := memory_analysis(probe.executable)) is not None:
            return probe, sum(counted_sizes(used)) - used.argument_size_in_bytes
        return probe, outcome.memory.temporaries if outcome.memory else 0


def in_f32(subject: Subject, passes: Sequence[Pass], budget: Budget) -> Outcome:
    """Its program after `passes`, and then tiled and recomputed as the lowered one may be."""
    report, policy = subject.record.report, subject.settings.policy
    target: Any = "cpu" if subject.devices.platform == "cpu" else report.target
    *tiling, _ = FitMemory(budget, target, memory=policy.memory).stages()
    has_onednn = any(each.code == ONEDNN for each in report.decisions)
    stages = [*subject.silencing(), *passes, *tiling, *[Convolutions("cpu")] * has_onednn]
    stages.append(FitMemory(budget, target, memory=False))
    caller = Caller(report.name, runs_here=has_onednn)
    return run_passes(subject.record.original, stages, caller=caller)


def did_not_run(error: Exception) -> str:
    cause = " ".join(str(error).split())[:200]
    return f"its f32 form did not run ({type(error).__name__}: {cause})"


def _budget_for(subject: Subject) -> Budget:
    record = subject.record
    if record.budget != "auto" or (memory := record.report.memory) is None:
        return record.budget
    return int(_MEMORY_SHARE * memory.total) + _MEMORY_SLACK


def _arguments_on_the_host(program: Program) -> set[int]:
    on_host = host_values(program)
    return {n for n, value in enumerate(program.entries[0].body.arguments) if value in on_host}
