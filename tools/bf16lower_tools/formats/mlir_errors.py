"""MLIR's diagnostics, as the tool's own."""

import contextlib
import re
from collections.abc import Iterator

from jaxlib.mlir import ir

from bf16lower_passes.ir.locations import parts_of
from bf16lower_tools.diagnostics import ToolError, gist

UNNAMED_BUFFER = "-"


def located(error: ir.MLIRError, remedy: str) -> ToolError:
    """The first of MLIR's errors, at its place."""
    if not error.error_diagnostics:
        return ToolError(f"{gist(error.message)}; {remedy}.")
    first = error.error_diagnostics[0]
    message = gist(first.message)
    if "allow-unregistered-dialect" in first.message or "allowUnregistered" in first.message:
        message = re.split(r"\. If this| If this", message)[0]
        remedy = "pass --allow-unregistered-dialect"
    elif message.startswith("Dialect `"):
        remedy = (
            "print the module with --mlir-print-op-generic, and pass --allow-unregistered-dialect"
        )
    return ToolError(f"{message}; {remedy}.", *_place(first.location))


@contextlib.contextmanager
def explained(failure: str, remedy: str) -> Iterator[None]:
    """Turn a native call's failure into one sentence, with the cause that MLIR or XLA gave."""
    causes: list[str] = []

    def collect(diagnostic: ir.Diagnostic) -> bool:
        if diagnostic.severity == ir.DiagnosticSeverity.ERROR:
            causes.append(diagnostic.message)
        return True

    try:
        with ir.Context.current.attach_diagnostic_handler(collect):
            yield
    except (ToolError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, ir.MLIRError):
            causes += [diagnostic.message for diagnostic in error.error_diagnostics]
        raise ToolError(f"{failure} ({gist(causes[0] if causes else error)}); {remedy}.") from error


def _place(location: ir.Location) -> tuple[str, int, int]:
    parts = parts_of(ir.Location.from_attr(location.attr), True)  # A diagnostic's has no subclass.
    if (at := next((each for each in parts if isinstance(each, ir.FileLineColLoc)), None)) is None:
        return "", 0, 0
    return "" if at.filename == UNNAMED_BUFFER else at.filename, at.start_line, at.start_col
