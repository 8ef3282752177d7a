"""Bring VHLO and MHLO to StableHLO, which the passes look into, and StableHLO back to VHLO."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

from bf16lower_tools import compat, limits
from bf16lower_tools.diagnostics import ToolError
from bf16lower_tools.formats.detect import artifact_version
from bf16lower_tools.formats.mlir_errors import explained
from bf16lower_tools.formats.signature import bytecode, clone

# Bring VHLO and MHLO to StableHLO, the only dialect that the passes look into.


def run_pipeline(module: ir.Module, passes: str) -> None:
    passmanager.PassManager.parse(f"builtin.module({passes})").run(module.operation)


def dialects_used(module: ir.Module) -> set[str]:
    return {name.partition(".")[0] for name in {op.name for op in _operations(module)}}


def as_stablehlo(module: ir.Module) -> ir.Module:
    dialects = dialects_used(module)
    if "vhlo" in dialects:
        with explained("this VHLO cannot be upgraded to StableHLO", "upgrade jax"):
            upgrade = f"vhlo-to-version{{target={stablehlo.get_current_version()}}}"
            run_pipeline(module, f"{upgrade},vhlo-legalize-to-stablehlo")
    if "mhlo" in dialects:
        # Inner ops first, so that a fusion's body is clean by the time it is moved out.
        for op in reversed([op for op in _operations(module) if op.name in _UNDO]):
            with ir.InsertionPoint(op), op.location:
                _UNDO[op.name](op)
        try:
            with explained("this MHLO has no StableHLO form", "dump it before XLA optimizes it"):
                module = ir.Module.parse(compat.mhlo_to_stablehlo(bytecode(module)))
        except ToolError:
            # What is left is private to XLA, and passes through like any unknown op.
            return module
    return module


def drop_import_residue(module: ir.Module) -> None:
    """XLA's importer leaves reducers that nothing calls, and shapes that a pass would outdate."""
    run_pipeline(module, "symbol-dce")
    for op in _operations(module):
        if "xla_shape" in op.attributes:
            del op.attributes["xla_shape"]


def _operations(module: ir.Module) -> Iterator[ir.Operation]:
    """Every op, each before those inside it."""
    pending = [(module.body, 0)]
    while pending:
        block, depth = pending.pop()
        limits.check_region_depth(depth)
        for view in block:
            op = view.operation
            yield op
            if len(op.regions):
                pending += [(inner, depth + 1) for region in op.regions for inner in region]


def _replace(op: ir.Operation, values: Any) -> None:
    for old, new in zip(op.results, values, strict=True):
        old.replace_all_uses_with(new)
    op.erase()


def _drop_copy(op: ir.Operation) -> None:
    _replace(op, list(op.operands))


def _inline_fusion(op: ir.Operation) -> None:
    body = op.regions[0].blocks[0]
    *inner, terminator = body
    inside, outside = [*body.arguments, *terminator.operands], [*op.operands, *op.results]
    if [value.type for value in inside] != [value.type for value in outside]:
        return
    for argument, operand in zip(body.arguments, op.operands, strict=True):
        argument.replace_all_uses_with(operand)
    for moved in inner:
        moved.move_before(op)
    _replace(op, list(terminator.operands))


def _spell_out_bitcast(op: ir.Operation) -> None:
    """A bitcast is a reshape in the order of memory, which the layouts give from minor to major."""
    source, result = op.operands[0], op.result.type
    if math.prod(source.type.shape) != math.prod(result.shape):
        return
    if source.type.element_type != result.element_type:
        retyped = ir.RankedTensorType.get(source.type.shape, result.element_type)
        source = stablehlo.bitcast_convert(retyped, source)

    def major_to_minor(name: str, rank: int) -> list[int]:
        if name not in op.attributes or rank < 2:
            return list(range(rank))
        return np.array(op.attributes[name]).tolist()[::-1]

    order = major_to_minor("result_layout", result.rank)
    stored = ir.RankedTensorType.get([result.shape[axis] for axis in order], result.element_type)
    in_memory = _transpose(source, major_to_minor("source_layout", source.type.rank))
    _replace(op, [_transpose(stablehlo.reshape(stored, in_memory), np.argsort(order).tolist())])


def _transpose(value: ir.Value, order: list[int]) -> ir.Value:
    return value if order == sorted(order) else stablehlo.transpose(value, order)


# What XLA's optimizer adds, and XLA will add again.
_UNDO = {"mhlo.copy": _drop_copy, "mhlo.fusion": _inline_fusion, "mhlo.bitcast": _spell_out_bitcast}


# StableHLO's portable artifacts.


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
