"""Run a module on this host's backend."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from bf16lower_passes.declarations import LegalizeCpu
from bf16lower_passes.pipeline import run_passes
from bf16lower_passes.targets import detect_target
from bf16lower_tools import compat
from bf16lower_tools.diagnostics import ToolError
from bf16lower_tools.formats import signature
from bf16lower_tools.formats.exports import export_module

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
