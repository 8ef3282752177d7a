"""`--check`: run a module before and after the passes, and compare the results."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
from jaxlib.mlir import ir

from bf16lower_passes.analysis import program as analysis
from bf16lower_passes.check.gaps import Digest, Expected, Verdict
from bf16lower_passes.check.judge import ExactJudge, Judge, judge_for
from bf16lower_passes.check.reference import Perturb, Reference
from bf16lower_passes.check.result_kinds import result_kinds
from bf16lower_passes.decisions import REPORT_A_BUG
from bf16lower_passes.declarations import Pass
from bf16lower_passes.ir.inlining import copy_module
from bf16lower_passes.pipeline import Outcome, run_passes
from bf16lower_tools.arguments import Request
from bf16lower_tools.checking.execution import (
    array_arguments,
    execute,
    host_devices,
    load_inputs,
    random_inputs,
)
from bf16lower_tools.diagnostics import Diagnostic
from bf16lower_tools.formats import signature
from bf16lower_tools.formats.mlir_errors import explained
from bf16lower_tools.formats.reading import Input
from bf16lower_tools.formats.writing import require_values

Arrays = Sequence[np.ndarray]


def check(program: Input, outcome: Outcome, request: Request) -> tuple[str, list[Diagnostic]]:
    """The table of errors, and what there is to say about them."""
    require_values(program.module, "--check")
    host_devices(signature.device_count(program.module))  # Before anything starts the backend.
    platforms = program.exported.platforms if program.exported else ()
    inputs = load_inputs(request.inputs, program) if request.inputs else random_inputs(program)
    remedy = "check it on the platform that it was made for, with real inputs from --inputs"
    with explained("the original module does not run here", remedy):
        before = execute(program.module, inputs, platforms)
        if not request.inputs and not all(map(_is_finite, before)):
            # Variances and second moments must not be negative.
            inputs = [np.abs(array).astype(array.dtype) for array in inputs]
            before = execute(program.module, inputs, platforms)
    given = inputs
    if outcome.key_added:
        inputs = [*inputs, np.zeros(2, np.uint32)]
    arguments = zip(inputs, array_arguments(outcome.module), strict=True)
    inputs = [array.astype(signature.dtype_of(argument.type)) for array, argument in arguments]
    with explained("the rewritten module does not run", REPORT_A_BUG):
        after = execute(outcome.module, inputs, platforms)

    is_stochastic = any(each.action == "rounded" for each in outcome.decisions)
    kind = judge_for(outcome.changes.are_exact, host_devices(1)[0].platform)
    make_judge = functools.partial(kind, tolerance=request.tolerance)
    verdicts, excused = _verdicts(
        program.module, given, platforms, before, after, make_judge, is_stochastic
    )
    findings = []
    if not all(map(_is_finite, before)):
        message = (
            "the original gives NaN or infinity on these inputs, and those elements show no "
            "error; pass realistic ones with --inputs."
        )
        findings.append(Diagnostic("warning", message))
    counted = (verdict for verdict in verdicts if verdict.path not in excused)
    worst = max(counted, key=lambda verdict: verdict.excess, default=None)
    if worst is not None and worst.is_wrong:
        fault = f"is off by {worst.error:.2e}, past the tolerance of {request.tolerance:g}"
        fault = worst.fault if worst.error <= request.tolerance else fault
        message = f"{worst.path} {fault}; leave ops in f32 with keep=, or raise --tolerance."
        if kind is ExactJudge:
            message = f"{worst.path} {worst.fault}, although nothing is rounded; {REPORT_A_BUG}."
        findings.append(Diagnostic("error", message))
    return _table(after, verdicts, excused), findings


def _verdicts(
    module: ir.Module,
    inputs: Arrays,
    platforms: Sequence[str],
    before: Arrays,
    after: Arrays,
    make_judge: Callable[..., Judge],
    is_stochastic: bool,
) -> tuple[list[Verdict], set[str]]:
    """As the decorator's check gives them, and the paths of those that it would not count."""
    indexed = analysis.Program(copy_module(module))
    name = signature.entry_point(module).name.value
    entry = next(each for each in indexed.entries if each.name == name)
    pairs = zip(result_kinds(indexed, entry), entry.results, strict=True)
    kinds = [kind for kind, value in pairs if value.dtype]
    # A result that is now stored in another type had its argument rounded too.
    kinds = [
        dataclasses.replace(kind, is_added=kind.is_added and old.dtype == new.dtype)
        for kind, old, new in zip(kinds, before, after, strict=True)
    ]
    numbers = (argument.arg_number for argument in array_arguments(module))
    given = dict(zip(numbers, inputs, strict=True))
    results = list(map(Digest.whole, after))

    def judge_by(values: Sequence[Digest]) -> Judge:
        expected = [
            Expected(path, v, k, tuple(given[a.number] for a in k.arguments), None, is_stochastic)
            for path, k, v in zip(_result_names(module), kinds, values, strict=True)
        ]
        return make_judge(expected, uses_float16=indexed.has_dtype({"f16"}))

    def in_f32(*further: Pass) -> list[Digest]:
        reference = run_passes(module, [Reference(), *further]).module
        return list(map(Digest.whole, execute(reference, inputs, platforms)))

    judge = judge_by(list(map(Digest.whole, before)))
    if judge.excess(results) > 1:
        # The passes may have made a 16-bit program more exact, and so unlike the original.
        exact = judge_by(in_f32())
        if exact.excess(results) > 1:
            exact.ignore_chaos(exact.verdicts(in_f32(Perturb(exact.perturbation))), results)
        judge = judge if exact.excess(results) > 1 else exact
    verdicts = judge.verdicts(results)
    return verdicts, {v.path for v in verdicts} - {v.path for v in judge.counted(results)}


def _is_finite(array: np.ndarray) -> bool:
    return bool(np.isfinite(array.astype(np.complex128)).all())


def _result_names(module: ir.Module) -> list[str]:
    entry = signature.entry_point(module)
    results = zip(entry.type.results, signature.result_attributes(entry), strict=True)
    paths = [
        named.get("jax.result_info") for kind, named in results if not signature.is_token(kind)
    ]
    return [getattr(path, "value", "") or f"result {number}" for number, path in enumerate(paths)]


def _table(results: Sequence[np.ndarray], verdicts: Sequence[Verdict], excused: set[str]) -> str:
    rows = [("result", "type", "error", "")]
    for array, each in zip(results, verdicts, strict=True):
        kind = f"{array.dtype}[{','.join(map(str, array.shape))}]"
        outcome = "unjudged" if each.path in excused else "FAILED" if each.is_wrong else "ok"
        rows.append((each.path, kind, f"{each.error:.2e}", outcome))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines) + "\n"
