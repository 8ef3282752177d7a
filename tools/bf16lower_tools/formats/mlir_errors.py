"""MLIR's diagnostics, as the tool's own."""

import contextlib
import re
from collections.abc import Iterator

from jaxlib.mlir import ir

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
    pending = [ir.Location.from_attr(location.attr)]  # A diagnostic's own has no subclass.
    while pending:
        location = pending.pop()
        if isinstance(location, ir.FileLineColLoc):
            file = "" if location.filename == UNNAMED_BUFFER else location.filename
            return file, location.start_line, location.start_col
        if isinstance(location, ir.NameLoc):
            pending.append(location.child_loc)
        elif isinstance(location, ir.CallSiteLoc):
            pending += [location.caller, location.callee]
        elif isinstance(location, ir.FusedLoc):
            pending += reversed(location.locations)
    return "", 0, 0
