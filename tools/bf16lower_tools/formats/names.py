"""Repair names in locations that are not UTF-8: MLIR's bindings abort when they read one."""

import re

from jaxlib.mlir import ir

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
