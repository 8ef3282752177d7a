"""Lower a kernel, which is a JAX function, and put its ops into the program."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxlib.mlir import ir

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.inlining import inline_calls, nested_ops
from bf16lower_passes.ir.nodes import Place, Value

_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "i1": "bool"}
_Signature = tuple[tuple[tuple[int, ...], str], ...]


def call_kernel(
    program: Program,
    place: Place,
    kernel: Callable[..., Any],
    inputs: Sequence[Value],
    **static: Any,
) -> list[Value]:
    key = (kernel, tuple((v.shape, v.dtype) for v in inputs), tuple(static.items()))
    if key not in program.kernels:
        program.kernels[key] = ir.Module.parse(_lowered(*key))
        inline_calls(program.kernels[key])
        _drop_shape_assertions(program.kernels[key])
    main = ir.SymbolTable(program.kernels[key].operation)["main"]
    copy = main.operation.clone(ir.InsertionPoint(main)).operation
    body = copy.regions[0].blocks[0]
    for argument, value in zip(body.arguments, inputs, strict=True):
        argument.replace_all_uses_with(value.handle)
    for op in nested_ops(copy):
        op.location = place.location
    *ops, terminator = body.operations
    for op in ops:
        place.point.insert(op.operation.detach_from_parent())
        program.adopt(op.operation, place.block)
    results = [program.values[returned] for returned in terminator.operands]
    copy.erase()
    return results


def _drop_shape_assertions(module: ir.Module) -> None:
    """An export insists that each dynamic size is 1 or more, which a kernel does not need."""
    for op in nested_ops(module.operation):
        is_call = op.name == "stablehlo.custom_call"
        if is_call and op.attributes["call_target_name"].value == "shape_assertion":
            op.erase()


@functools.lru_cache(maxsize=4096)
def _lowered(kernel: Callable[..., Any], signature: _Signature, static: tuple[Any, ...]) -> str:
    # A thread of its own is free of the mesh, the flags and the trace that the user is in.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_lower, functools.partial(kernel, **dict(static)), signature).result()


def _lower(kernel: Callable[..., Any], signature: _Signature) -> str:
    import jax  # Only now: the tool starts faster without it.

    scope = jax.export.SymbolicScope()

    def spec(index: int, shape: tuple[int, ...], dtype: str) -> jax.ShapeDtypeStruct:
        sizes = ",".join(str(n) if n >= 0 else f"d{index}_{axis}" for axis, n in enumerate(shape))
        name = _DTYPES.get(dtype) or dtype.replace("i", "int")
        return jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes, scope=scope), name)

    specs = [spec(index, *described) for index, described in enumerate(signature)]
    jitted = jax.jit(kernel, keep_unused=True)
    with jax.enable_x64(True):
        if all(n >= 0 for shape, _ in signature for n in shape):
            return str(jitted.trace(*specs).lower(lowering_platforms=("cuda",)).as_text())
        exported = jax.export.export(jitted, platforms=("cuda",))(*specs)
        return str(exported.mlir_module())
