"""Serialized `jax.export`s: a portable artifact, with the signature that JAX calls it by."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import export
from jax.tree_util import PyTreeDef, tree_structure, treedef_tuple
from jaxlib.mlir import ir

from bf16lower_tools import compat
from bf16lower_tools.diagnostics import ToolError
from bf16lower_tools.formats import signature
from bf16lower_tools.formats.dialects import write_artifact
from bf16lower_tools.formats.mlir_errors import explained


@dataclasses.dataclass
class _ForeignNode:
    """Stands in for a pytree type of the exporting program, such as an optimizer's state."""

    auxiliary: bytes
    children: Sequence[Any]


def read_export(data: bytes) -> export.Exported:
    serialized = bytearray(data)
    with explained(
        "JAX cannot read this export", "export it again, or upgrade jax if a newer one wrote it"
    ):
        for name in compat.unregistered_node_names(serialized):
            _register_foreign_node(name)
        return export.deserialize(serialized)


def _register_foreign_node(name: str) -> None:
    kind: Any = type(name, (_ForeignNode,), {})
    jax.tree_util.register_pytree_node(kind, lambda node: (node.children, node.auxiliary), kind)
    export.register_pytree_node_serialization(
        kind, serialized_name=name, serialize_auxdata=bytes, deserialize_auxdata=bytes
    )


def check_signature(exported: export.Exported, module: ir.Module) -> None:
    kind = signature.entry_point(module).type
    expected = (
        first_array_argument(exported) + len(exported.module_kept_var_idx),
        len(exported.ordered_effects) + len(exported.out_avals),
    )
    is_in_range = all(index < len(exported.in_avals) for index in exported.module_kept_var_idx)
    if expected != (len(kind.inputs), len(kind.results)) or not is_in_range:
        raise ToolError("this export's signature does not match its module; export it again.")


def first_array_argument(exported: export.Exported) -> int:
    """The module takes the platform's index and a token for each ordered effect first."""
    return (len(exported.platforms) > 1) + len(exported.ordered_effects)


def rewrite_export(
    exported: export.Exported, module: ir.Module, version: str | None, *, key_added: bool
) -> bytes:
    """The export around a changed module. Its derivative, if any, is of the old one, and goes."""
    exported = compat.without_vjp(exported)
    if key_added:
        module = signature.clone(module)
        exported = _with_key(exported, signature.entry_point(module))
    kind = signature.entry_point(module).type
    in_avals = list(exported.in_avals)
    arrays = kind.inputs[first_array_argument(exported) :]
    for index, argument in zip(exported.module_kept_var_idx, arrays, strict=True):
        in_avals[index] = _retyped(in_avals[index], argument)
    results = zip(exported.out_avals, kind.results[len(exported.ordered_effects) :], strict=True)
    exported = dataclasses.replace(
        exported,
        in_avals=tuple(in_avals),
        out_avals=tuple(_retyped(aval, result) for aval, result in results),
        mlir_module_serialized=write_artifact(module, version),
    )
    return bytes(exported.serialize())


def _with_key(exported: export.Exported, main: Any) -> export.Exported:
    """Add the key as the last positional argument: keyword arguments come after it when flat."""
    positional, keywords = exported.in_tree.children()
    index = positional.num_leaves
    before = [kept for kept in exported.module_kept_var_idx if kept < index]
    after = [kept + 1 for kept in exported.module_kept_var_idx if kept >= index]
    signature.move_last_argument(main, first_array_argument(exported) + len(before))
    key = jax.core.ShapedArray((2,), np.dtype(np.uint32))
    return dataclasses.replace(
        compat.with_unsharded_input(exported, index),
        in_tree=_call_tree([*positional.children(), tree_structure(0)], keywords),
        in_avals=(*exported.in_avals[:index], key, *exported.in_avals[index:]),
        module_kept_var_idx=(*before, index, *after),
    )


def _call_tree(positional: list[PyTreeDef], keywords: PyTreeDef) -> PyTreeDef:
    return treedef_tuple([treedef_tuple(positional), keywords])


def _retyped(aval: Any, kind: ir.Type) -> Any:
    # The passes change only floats. Keys and `float0` have other types in the module anyway.
    if not jax.dtypes.issubdtype(aval.dtype, np.floating):
        return aval
    dtype = signature.dtype_of(kind)
    return aval if dtype == aval.dtype else aval.update(dtype=dtype, weak_type=False)


def export_module(module: ir.Module, platform: str, version: str | None = None) -> export.Exported:
    """An export with flat arguments, for a module that came in another format."""
    module = signature.with_main(module)
    kind = signature.entry_point(module).type
    inputs, outputs = tuple(map(_aval, kind.inputs)), tuple(map(_aval, kind.results))
    return compat.new_export(
        fun_name="main",
        in_tree=tree_structure(((0,) * len(inputs), {})),
        in_avals=inputs,
        out_tree=tree_structure(0 if len(outputs) == 1 else (0,) * len(outputs)),
        out_avals=outputs,
        nr_devices=signature.device_count(module),
        platforms=(platform,),
        # A bare module does not say which platforms it can run on.
        disabled_safety_checks=(export.DisabledSafetyCheck.platform(),),
        mlir_module_serialized=write_artifact(module, version),
        uses_global_constants=False,
    )


def _aval(kind: Any) -> Any:
    dtype = signature.dtype_of(kind)
    if not kind.has_static_shape:
        raise ToolError(
            f"an export needs names for the dynamic dimensions of {kind}, and a bare module has "
            "none; give the serialized jax.export as the input, or use --emit=portable."
        )
    return jax.core.ShapedArray(tuple(kind.shape), dtype)
