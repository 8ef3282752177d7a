"""`--check`: run a module before and after the passes, and compare the results."""

from collections.abc import Sequence

import numpy as np
from jaxlib.mlir import ir

from bf16lower_passes.pipeline import Outcome
from bf16lower_tools.arguments import Request
from bf16lower_tools.checking.execution import array_arguments, execute, host_devices
from bf16lower_tools.checking.sample_inputs import is_inexact, load_inputs, random_inputs
from bf16lower_tools.diagnostics import Diagnostic
from bf16lower_tools.formats import signature
from bf16lower_tools.formats.mlir_errors import explained
from bf16lower_tools.formats.reading import Program
from bf16lower_tools.formats.writing import require_values

# Some gradients are truly zero, so a result's norm counts as at least this much of the largest.
NORM_FLOOR = 1e-3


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
    if outcome.key_added:
        inputs = [*inputs, np.zeros(2, np.uint32)]
    arguments = zip(inputs, array_arguments(outcome.module), strict=True)
    inputs = [array.astype(signature.dtype_of(argument.type)) for array, argument in arguments]
    with explained("the rewritten module does not run", "report this as a bug in bf16lower"):
        after = execute(outcome.module, inputs, platforms)

    names, errors = _result_names(program.module), relative_errors(before, after)
    findings = []
    if not all(map(_is_finite, before)):
        message = (
            "the original gives NaN or infinity on these inputs, and those elements show no "
            "error; pass realistic ones with --inputs."
        )
        findings.append(Diagnostic("warning", message))
    if max(errors, default=0) > request.tolerance:
        message = (
            f"{names[np.argmax(errors)]} is off by {max(errors):.2e}, past the tolerance of "
            f"{request.tolerance:g}; leave ops in f32 with keep=, or raise --tolerance."
        )
        findings.append(Diagnostic("error", message))
    return _table(names, after, errors, request.tolerance), findings


def relative_errors(before: Sequence[np.ndarray], after: Sequence[np.ndarray]) -> list[float]:
    """Each result's L2 error, relative to its norm. A new NaN or infinity counts as infinite.

    Indices and flags have no distance, so their error is the share of elements that differ.
    """
    norms = [float(np.linalg.norm(_wide(array)[np.isfinite(_wide(array))])) for array in before]
    floats = (norm for norm, array in zip(norms, before, strict=True) if is_inexact(array.dtype))
    floor = max(NORM_FLOOR * max(floats, default=0), np.finfo(np.float64).tiny)
    errors: list[float] = []
    for old, new, norm in zip(before, after, norms, strict=True):
        if not is_inexact(old.dtype):
            errors.append(int(np.count_nonzero(old != new)) / max(old.size, 1))
            continue
        old, new = _wide(old), _wide(new)
        differs = (old != new) & ~(np.isnan(old) & np.isnan(new))
        distance = float(np.linalg.norm(old[differs] - new[differs]))
        errors.append(distance / max(norm, float(floor)) if np.isfinite(distance) else np.inf)
    return errors


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64).ravel()


def _is_finite(array: np.ndarray) -> bool:
    return bool(np.isfinite(_wide(array)).all())


def _result_names(module: ir.Module) -> list[str]:
    entry = signature.entry_point(module)
    results = zip(entry.type.results, signature.result_attributes(entry), strict=True)
    paths = [
        named.get("jax.result_info") for kind, named in results if not signature.is_token(kind)
    ]
    return [getattr(path, "value", "") or f"result {number}" for number, path in enumerate(paths)]


def _table(
    names: list[str], results: Sequence[np.ndarray], errors: list[float], tolerance: float
) -> str:
    rows = [("result", "type", "error", "")]
    for name, array, error in zip(names, results, errors, strict=True):
        kind = f"{array.dtype}[{','.join(map(str, array.shape))}]"
        rows.append((name, kind, f"{error:.2e}", "ok" if error <= tolerance else "FAILED"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(lines) + "\n"
