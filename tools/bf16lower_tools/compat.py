"""Every use that the tool makes of JAX's and jaxlib's private modules, and of their versions.

`jax` itself is imported only by the functions that need it, as it takes a second to load.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from jaxlib import _hlo, _jax
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, mhlo, mpmd, sdy, stablehlo

hlo_to_stablehlo = _jax.mlir.hlo_to_stablehlo
mhlo_to_stablehlo = _jax.mlir.mhlo_to_stablehlo
refine_polymorphic_shapes = _jax.mlir.refine_polymorphic_shapes


def make_context() -> ir.Context:
    """A context with the dialects that JAX's has, and `quant`."""
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context = ir.Context()
    context.enable_multithreading(False)
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    for dialect in (stablehlo, chlo, sdy, mpmd):
        dialect.register_dialect(context)
    mhlo.register_mhlo_dialect(context)
    stablehlo.register_stablehlo_passes()
    # `quant` has no binding in jaxlib, but a pass that depends on it loads it.
    with context, ir.Location.unknown():
        loader = passmanager.PassManager.parse("builtin.module(vhlo-legalize-to-stablehlo)")
        loader.run(ir.Module.create().operation)
    return context


def is_decoding_error(error: Exception) -> bool:
    """Whether the bindings met a string in the IR that is not UTF-8."""
    return isinstance(error, UnicodeDecodeError) or str(error).endswith("(): conversion error!")


def hlo_text_to_proto(text: str) -> bytes:
    return _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()


def hlo_proto_to_text(proto: bytes, *, large_constants: bool) -> str:
    options = _hlo.HloPrintOptions.short_parsable()
    options.print_large_constants = large_constants
    options.print_metadata = True
    return _hlo.HloModule.from_serialized_hlo_module_proto(proto).to_string(options)


def hlo_program_shape(proto: bytes) -> Any:
    return _hlo.XlaComputation(proto).program_shape()


def bytecode_to_hlo_proto(bytecode: bytes, *, tuple_arguments: bool, tuple_result: bool) -> bytes:
    computation = _jax.mlir.mlir_module_to_xla_computation(bytecode, tuple_arguments, tuple_result)
    return computation.as_serialized_hlo_module_proto()


def unregistered_node_names(serialized: bytearray) -> Iterator[str]:
    """The names of the custom pytree nodes in an export that this process does not know."""
    from jax._src.export import _export, serialization_generated

    root = serialization_generated.Exported.GetRootAsExported(serialized)
    pending = [root.InTree(), root.OutTree()]
    while pending:
        node = pending.pop()
        pending += [node.Children(i) for i in range(node.ChildrenLength())]
        if (name := node.CustomName()) and name.decode() not in _export.deserialization_registry:
            yield name.decode()


def new_export(**fields: Any) -> Any:
    """An `Exported` with these public fields, and no shardings, effects or derivative."""
    from jax import export

    no_inputs, no_outputs = (None,) * len(fields["in_avals"]), (None,) * len(fields["out_avals"])
    fields |= {
        "in_shardings_hlo": no_inputs,
        "out_shardings_hlo": no_outputs,
        "_in_named_shardings": no_inputs,
        "_out_named_shardings": no_outputs,
        "ordered_effects": (),
        "unordered_effects": (),
        "calling_convention_version": export.maximum_supported_calling_convention_version,
        "module_kept_var_idx": tuple(range(len(no_inputs))),
        "_get_vjp": None,
    }
    if any(field.name == "_has_named_shardings" for field in dataclasses.fields(export.Exported)):
        fields["_has_named_shardings"] = True
    return export.Exported(**fields)


def without_vjp(exported: Any) -> Any:
    return dataclasses.replace(exported, _get_vjp=None)


def with_unsharded_input(exported: Any, index: int) -> Any:
    """The export with a slot for one more input in its lists of shardings."""

    def widened(shardings: Sequence[Any]) -> tuple[Any, ...]:
        return (*shardings[:index], None, *shardings[index:])

    return dataclasses.replace(
        exported,
        in_shardings_hlo=widened(exported.in_shardings_hlo),
        _in_named_shardings=widened(exported._in_named_shardings),
    )


def evaluate_dimension(dimension: Any, size: int) -> int:
    """A symbolic dimension's value when each of its variables is `size`."""
    if isinstance(dimension, int):
        return dimension
    return int(dimension._evaluate(dict.fromkeys(dimension._get_vars(), size)))
