"""StableHLO's portable artifacts."""

import contextlib

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from bf16lower_tools.diagnostics import ToolError
from bf16lower_tools.formats.detect import artifact_version
from bf16lower_tools.formats.dialects import dialects_used, run_pipeline
from bf16lower_tools.formats.mlir_errors import explained
from bf16lower_tools.formats.signature import clone


def read_artifact(data: bytes) -> tuple[ir.Module, str]:
    """The module, and the version of StableHLO that it was written for."""
    numbers = artifact_version(data)
    version, current = ".".join(map(str, numbers)), stablehlo.get_current_version()
    if numbers[:2] > tuple(map(int, current.split(".")))[:2]:
        raise ToolError(
            f"this artifact is from StableHLO {version}, which is newer than this jaxlib's "
            f"{current}; upgrade jax, or serialize it for {current} or earlier."
        )
    with explained("the StableHLO artifact is damaged or cut short", "export it again"):
        module = stablehlo.deserialize_portable_artifact(ir.Context.current, data)
        module.operation.verify()
    return module, version


def write_artifact(module: ir.Module, version: str | None = None) -> bytes:
    """Write for `version` if it has every op, so that what read the input reads the output."""
    month_old = stablehlo.StablehloCompatibilityRequirement.WEEK_4  # As jax.export chooses.
    for older in (version, stablehlo.get_version_from_compatibility_requirement(month_old)):
        if older:
            with contextlib.suppress(ToolError):
                return _serialize(module, older)
    return _serialize(module, stablehlo.get_current_version())


def _serialize(module: ir.Module, version: str) -> bytes:
    with explained("the module has no portable form", "use --emit=bytecode or --emit=mlir"):
        copy = clone(module)  # Serializing turns a module into VHLO in place.
        if "chlo" in dialects_used(copy):
            run_pipeline(copy, "func.func(chlo-legalize-to-stablehlo,shape-legalize-to-stablehlo)")
        # Other dialects are allowed for Shardy's sake.
        return stablehlo.serialize_portable_artifact(copy, version, allow_other_dialects=True)
