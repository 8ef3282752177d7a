"""Read a module from any of the formats. An MLIR context must be active."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from jaxlib.mlir import ir

from bf16lower_tools import limits
from bf16lower_tools.diagnostics import ToolError
from bf16lower_tools.formats import hlo
from bf16lower_tools.formats.detect import Format
from bf16lower_tools.formats.dialects import as_stablehlo, read_artifact
from bf16lower_tools.formats.mlir_errors import explained, located

if TYPE_CHECKING:
    from jax.export import Exported


@dataclass(frozen=True)
class Input:
    """A module, with what its format said beside it."""

    module: ir.Module
    version: str | None = None  # Of StableHLO, for an artifact.
    tuples: hlo.Tuples = field(default_factory=hlo.Tuples)
    exported: Exported | None = None
    serialized_export: bytes = b""


def read_program(
    kind: Format, content: bytes | str, name: str, *, needs_values: bool = True
) -> Input:
    """Read what `formats.detect` returned. Without `needs_values`, constants may be elided."""
    program = _read(kind, content, name, needs_values)
    module = as_stablehlo(program.module)
    if kind != "mlir" or HIGH_BYTE.search(str(content)):
        module = with_readable_names(module)
    return replace(program, module=module)


def _read(kind: Format, content: bytes | str, name: str, needs_values: bool) -> Input:
    if isinstance(content, str):
        limits.check_brackets(content)
        if kind == "mlir":
            return Input(_parse_text(content, name))
        module, tuples = hlo.read_text(content, needs_values=needs_values)
        return Input(module, tuples=tuples)
    if kind == "hlo-proto":
        module, tuples = hlo.read_proto(content)
        return Input(module, tuples=tuples)
    if kind == "portable":
        module, version = read_artifact(content)
        return Input(module, version)
    if kind == "jax-export":
        from bf16lower_tools.formats import exports

        exported = exports.read_export(content)
        module, version = read_artifact(exported.mlir_module_serialized)
        exports.check_signature(exported, module)
        return Input(module, version, exported=exported, serialized_export=content)
    with explained(
        "this MLIR bytecode is damaged, cut short, or from another version of MLIR",
        "export it again, as text or as a portable artifact",
    ):
        module = ir.Module.parse(content)
    return Input(module)


def _parse_text(text: str, name: str) -> ir.Module:
    try:
        return _parse_named(text, name) or ir.Module.parse(text)
    except ir.MLIRError as error:
        raise located(error, "correct the IR, or export it again if it is cut short") from None
    except UnicodeDecodeError:
        # MLIR quoted a string of the input that is not UTF-8.
        raise ToolError("the IR is invalid; correct it, or export it again.") from None


def _parse_named(text: str, name: str) -> ir.Module | None:
    """Only `Operation.parse` puts the file's name into locations, and it takes just one op."""
    try:
        top = ir.Operation.parse(text, source_name=name).operation
    except ir.MLIRError as error:
        if "single top-level operation" in str(error):
            return None
        raise
    module = ir.Module.create(top.location)
    if top.name != "builtin.module":
        module.body.append(top)
        module.operation.verify()
        return module
    for attribute in top.attributes:
        module.operation.attributes[attribute] = top.attributes[attribute]
    for op in list(top.regions[0].blocks[0]):
        module.body.append(op)
    return module


# Repair names in locations that are not UTF-8: MLIR's bindings abort when they read one.

HIGH_BYTE = re.compile(r"\\[89A-F][0-9A-F]", re.IGNORECASE)  # As MLIR escapes it in a string.

# Locations are printed as aliases, so a name follows `loc(`, or `callsite(` and `at` in arguments.
_NAME = re.compile(r'(?:loc\(|callsite\(| at |"\()"[^"\n]*"')
_ESCAPES = re.compile(r"\\\\|(?:\\[89A-F][0-9A-F])+")


def with_readable_names(module: ir.Module) -> ir.Module:
    outline = module.operation.get_asm(
        enable_debug_info=True, large_elements_limit=0, large_resource_limit=0
    )
    if not HIGH_BYTE.search(outline) or _repaired(outline) == outline:
        return module
    return ir.Module.parse(_repaired(module.operation.get_asm(enable_debug_info=True)))


def _repaired(text: str) -> str:
    return _NAME.sub(lambda name: _ESCAPES.sub(_as_utf8, name[0]), text)


def _as_utf8(escapes: re.Match[str]) -> str:
    data = bytes.fromhex(escapes[0].replace("\\", ""))
    return "".join(f"\\{byte:02X}" for byte in data.decode(errors="replace").encode()) or escapes[0]
