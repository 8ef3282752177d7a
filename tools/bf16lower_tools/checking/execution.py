"""Run a module on this host's backend."""

from __future__ import annotations

import contextlib
import math
import re
import zipfile
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from bf16lower_passes.check.gaps import is_inexact
from bf16lower_passes.declarations import LegalizeCpu
from bf16lower_passes.pipeline import run_passes
from bf16lower_passes.targets import detect_target
from bf16lower_tools import compat
from bf16lower_tools.diagnostics import ToolError, gist
from bf16lower_tools.formats import signature
from bf16lower_tools.formats.exports import export_module
from bf16lower_tools.formats.reading import Input

_CALLEE = "bf16_opt_entry"


def array_arguments(module: ir.Module) -> list[Any]:
    """The entry point's arguments that a caller supplies."""
    entry = signature.entry_point(module)
    attributes = signature.argument_attributes(entry)
    return [
        argument
        for argument, named in zip(entry.arguments, attributes, strict=True)
        if not signature.is_token(argument.type) and "jax.global_constant" not in named
    ]


def host_devices(count: int) -> list[Any]:
    if count > 1:
        with contextlib.suppress(RuntimeError):  # Too late, if the backend has started.
            jax.config.update("jax_num_cpu_devices", count)
    devices = jax.devices() if jax.device_count() >= count else jax.devices("cpu")
    if len(devices) < count:
        raise ToolError(
            f"the module needs {count} devices, and this host has {len(devices)}; check a "
            "version of it for fewer."
        )
    return devices[:count]


def execute(
    module: ir.Module,
    arrays: Sequence[np.ndarray],
    platforms: Sequence[str] = (),
    *,
    legalize: bool = True,
) -> list[np.ndarray]:
    """The entry point's results, without its tokens. `platforms` are those of its export."""
    devices = host_devices(signature.device_count(module))
    platform = devices[0].platform
    names = ("cuda", "rocm") if platform == "gpu" else (platform,)
    index = next((i for i, name in enumerate(platforms) if name in names), 0)
    module = _with_static_main(module, arrays, index)
    if legalize and platform == "cpu":
        has_dots = detect_target(platform) == "cpu-bf16"
        module = run_passes(module, [LegalizeCpu("cpu-bf16" if has_dots else "cpu")]).module
    exported = export_module(module, names[0], stablehlo.get_current_version())
    everywhere = jax.NamedSharding(jax.sharding.Mesh(devices, "bf16_opt"), jax.P())
    with jax.enable_x64():
        results = jax.jit(exported.call, out_shardings=everywhere)(
            *jax.device_put(list(arrays), everywhere)
        )
        return [np.asarray(result) for result in jax.tree.leaves(results)]


def _with_static_main(module: ir.Module, arrays: Sequence[np.ndarray], platform: int) -> ir.Module:
    """A copy whose `main` takes just these arrays, with their shapes."""
    module = signature.clone(module)
    _drop_assertions(module)
    entry = signature.entry_point(module)
    supplied = array_arguments(module)
    static = [
        ir.RankedTensorType.get(array.shape, argument.type.element_type)
        for argument, array in zip(supplied, arrays, strict=True)
    ]
    returned = [kind for kind in entry.type.results if not signature.is_token(kind)]
    is_plain = (static, returned) == (entry.type.inputs, entry.type.results)
    if is_plain and all(getattr(kind, "has_static_shape", True) for kind in returned):
        return module

    signature.rename(module, entry, _CALLEE)
    entry.attributes["sym_visibility"] = ir.StringAttr.get("private")
    main = func.FuncOp("main", (static, returned), ip=ir.InsertionPoint(module.body))
    with ir.InsertionPoint(main.add_entry_block()):
        given = dict(zip((a.arg_number for a in supplied), main.arguments, strict=True))
        operands = []
        for number, kind in enumerate(entry.type.inputs):
            if number in given:
                operands.append(stablehlo.convert(kind, given[number]))
            elif signature.is_token(kind):
                operands.append(stablehlo.create_token())
            else:
                operands.append(
                    stablehlo.constant(ir.Attribute.parse(f"dense<{platform}> : {kind}"))
                )
        results = func.CallOp(entry, operands).results
        func.ReturnOp([result for result in results if not signature.is_token(result.type)])
    refined = compat.refine_polymorphic_shapes(signature.bytecode(module), enable_shardy=True)
    return ir.Module.parse(refined)


def _drop_assertions(module: ir.Module) -> None:
    """StableHLO's test programs call `check.*`, which only its interpreter has."""
    for function in module.body:
        for op in [op for region in function.regions for block in region for op in block]:
            is_call = op.operation.name == "stablehlo.custom_call" and not len(op.results)
            if is_call and op.attributes["call_target_name"].value.startswith("check."):
                op.operation.erase()


# The arguments that `--check` runs a module on: seeded random ones, or those of an .npz file.

DYNAMIC_SIZE = 8
SEED = 0


def random_inputs(program: Input) -> list[np.ndarray]:
    generator = np.random.default_rng(SEED)
    arrays = []
    for number, argument in enumerate(array_arguments(program.module)):
        dtype = signature.dtype_of(argument.type)
        shape = _sample_shape(program, number, argument.type)
        if is_inexact(dtype):
            values: Any = generator.standard_normal(shape, np.float32)
            if dtype.kind == "c":
                values = values + 1j * generator.standard_normal(shape, np.float32)
            # Scaled as weights are, so that a deep network does not blow up.
            values = values / math.sqrt(math.prod(shape[:-1]) or 1)
        else:
            values = generator.integers(0, 2, shape)  # Valid as labels, indices and masks.
        arrays.append(np.asarray(values).astype(dtype))
    return arrays


def _sample_shape(program: Input, number: int, kind: Any) -> list[int]:
    sizes = [DYNAMIC_SIZE] * kind.rank
    if exported := program.exported:
        symbolic = exported.in_avals[exported.module_kept_var_idx[number]].shape
        sizes[: len(symbolic)] = [compat.evaluate_dimension(d, DYNAMIC_SIZE) for d in symbolic]
    return [sizes[i] if kind.is_dynamic_dim(i) else size for i, size in enumerate(kind.shape)]


def load_inputs(path: str, program: Input) -> list[np.ndarray]:
    saved = _load(path)
    arguments = array_arguments(program.module)
    names = [_name(argument) for argument in arguments]
    keys = list(saved)
    if len(set(names)) == len(names) and saved.keys() >= set(names):
        keys = names
    elif all(re.fullmatch(r"(arr|arg)?_?[0-9]+", key) for key in keys):
        keys.sort(key=lambda key: int(key.lstrip("arg_")))
    if program.exported and keys is not names and len(keys) == len(program.exported.in_avals):
        keys = [keys[index] for index in program.exported.module_kept_var_idx]
    if len(keys) != len(arguments):
        raise ToolError(
            f"the module takes {len(arguments)} arrays, and this file has {len(keys)}; save one "
            "for each argument, in order, with numpy.savez.",
            path,
        )
    pairs = zip(keys, arguments, strict=True)
    return [_fitted(saved[key], key, argument, path) for key, argument in pairs]


def _name(argument: Any) -> str:
    return argument.location.name_str if isinstance(argument.location, ir.NameLoc) else ""


def _load(path: str) -> dict[str, np.ndarray]:
    remedy = "write the arguments with numpy.savez"
    try:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise ToolError(f"this is not an .npz file; {remedy}.", path)
            file.seek(0)
            return {key: np.asarray(array) for key, array in np.load(file).items()}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        cause = gist(getattr(error, "strerror", None) or error)
        raise ToolError(f"cannot read the inputs ({cause}); {remedy}.", path) from None


def _fitted(array: np.ndarray, key: str, argument: Any, path: str) -> np.ndarray:
    kind, dtype = argument.type, signature.dtype_of(argument.type)
    if array.dtype.kind == "V" and array.dtype.itemsize == dtype.itemsize:
        array = array.view(dtype)  # NumPy saves bf16 and the 8-bit floats as raw bytes.
    has_shape = array.ndim == kind.rank and all(
        kind.is_dynamic_dim(axis) or size == kind.shape[axis]
        for axis, size in enumerate(array.shape)
    )
    allowed = "biu" + ("f" if is_inexact(dtype) else "") + ("c" if dtype.kind == "c" else "")
    if not has_shape or not (array.dtype == dtype or array.dtype.kind in allowed):
        raise ToolError(
            f"{key!r} is {array.dtype} of shape {array.shape}, but argument {argument.arg_number} "
            f"is {kind}; save the arrays in the order of the arguments.",
            path,
        )
    return array.astype(dtype)
