"""`--check`: run a module before and after the passes, and compare the results."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxlib.mlir import ir

from bf16lower_passes.analysis import program as analysis
from bf16lower_passes.analysis.result_kinds import result_kinds
from bf16lower_passes.ir.inlining import copy_module
from bf16lower_passes.pipeline import Outcome, run_passes
from bf16lower_passes.transforms.reference import Reference
from bf16lower_passes.verdicts import Verdict, judge, measure
from bf16lower_tools.arguments import Request
from bf16lower_tools.checking.execution import array_arguments, execute, host_devices
from bf16lower_tools.checking.sample_inputs import load_inputs, random_inputs
from bf16lower_tools.diagnostics import Diagnostic
from bf16lower_tools.formats import signature
from bf16lower_tools.formats.mlir_errors import explained
from bf16lower_tools.formats.reading import Program
from bf16lower_tools.formats.writing import require_values


def check(program: Program, outcome: Outcome, request: Request) -> tuple[str, list[Diagnostic]]:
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
    with explained("the rewritten module does not run", "report this as a bug in bf16lower"):
        after = execute(outcome.module, inputs, platforms)

    judge = _judge_for(program.module, given, request.tolerance)
    verdicts = judge(after, before)
    if any(verdict.is_wrong for verdict in verdicts):
        # The passes may have made a 16-bit program more exact, and so unlike the original.
        reference = run_passes(program.module, [Reference()]).module
        against_f32 = judge(after, execute(reference, given, platforms))
        verdicts = verdicts if any(verdict.is_wrong for verdict in against_f32) else against_f32
    findings = []
    if not all(map(_is_finite, before)):
        message = (
            "the original gives NaN or infinity on these inputs, and those elements show no "
            "error; pass realistic ones with --inputs."
        )
        findings.append(Diagnostic("warning", message))
    worst = max(verdicts, key=lambda verdict: verdict.excess, default=None)
    if worst is not None and worst.is_wrong:
        message = (
            f"{worst.path} is off by {worst.error:.2e}, past the tolerance of "
            f"{request.tolerance:g}; leave ops in f32 with keep=, or raise --tolerance."
        )
        findings.append(Diagnostic("error", message))
    return _table(after, verdicts), findings


def _judge_for(
    module: ir.Module, inputs: Sequence[np.ndarray], tolerance: float
) -> Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], list[Verdict]]:
    """A function of the results and their right values, which judges as the decorator does."""
    indexed = analysis.Program(copy_module(module))
    name = signature.entry_point(module).name.value
    entry = next(each for each in indexed.entries if each.name == name)
    kinds, names = result_kinds(indexed, entry), _result_names(module)
    paths = (entry.argument_path(argument.arg_number) for argument in array_arguments(module))
    by_path = dict(zip(paths, inputs, strict=True))

    def judged(got: Sequence[np.ndarray], want: Sequence[np.ndarray]) -> list[Verdict]:
        sums = [
            measure(new, true, by_path.get(kind.argument), kind, tolerance)
            for new, true, kind in zip(got, want, kinds, strict=True)
        ]
        return judge(names, kinds, sums, tolerance)

    return judged


def _is_finite(array: np.ndarray) -> bool:
    return bool(np.isfinite(array.astype(np.complex128)).all())


def _result_names(module: ir.Module) -> list[str]:
    entry = signature.entry_point(module)
    results = zip(entry.type.results, signature.result_attributes(entry), strict=True)
    paths = [
        named.get("jax.result_info") for kind, named in results if not signature.is_token(kind)
    ]
    return [getattr(path, "value", "") or f"result {number}" for number, path in enumerate(paths)]


def _table(results: Sequence[np.ndarray], verdicts: Sequence[Verdict]) -> str:
    rows = [("result", "type", "error", "")]
    for array, each in zip(results, verdicts, strict=True):
        kind = f"{array.dtype}[{','.join(map(str, array.shape))}]"
        rows.append((each.path, kind, f"{each.error:.2e}", "FAILED" if each.is_wrong else "ok"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines) + "\n"
