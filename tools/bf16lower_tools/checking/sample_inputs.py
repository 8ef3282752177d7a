"""The arguments that `--check` runs a module on: seeded random ones, or those of an .npz file."""

import math
import re
import zipfile
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from bf16lower_passes.check.gaps import is_inexact
from bf16lower_tools import compat
from bf16lower_tools.checking.execution import array_arguments
from bf16lower_tools.diagnostics import ToolError, gist
from bf16lower_tools.formats import signature
from bf16lower_tools.formats.reading import Input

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
