"""Tags on a function's arguments and results, and on its rounding key.

JAX's transforms add, drop and reorder a jit's operands, and forget their names. A tag is an
identity op that stays with its value, so the passes can still tell which is which. Only a
function with narrow arguments, or with a key, has tags.
"""

import dataclasses
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from bf16lower import _compat
from bf16lower_kernels.rounding import fold_in

ATTRIBUTE = "bf16lower.tag"


@dataclass(frozen=True)
class Tag:
    """What a value was before any transform, and which transforms it has been through."""

    # A "ref" is the last value of one. A "tangent" only keeps the key in a derivative.
    kind: Literal["argument", "result", "ref", "tangent", "key"]
    path: str = ""
    number: int = 0  # Among the function's flat results.
    is_donated: bool = False
    is_state: bool = False  # `state=` names it.
    is_scalar: bool = False  # Before any vmap.
    follows_key: bool = False  # Under a vmap of the key alone, each lane needs a copy of it.
    vmap_depth: int = 0
    is_differentiated: bool = False
    manual_axes: tuple[str, ...] = ()  # Those whose indices follow the key's two words.
    dtype_error: str = ""  # The error that made the function be traced with f32 arguments.

    def replace(self, **changes: Any) -> "Tag":
        return dataclasses.replace(self, **changes)


_tag_p = Primitive("precision_lower_tag")


def tagged(value: Any, tag: Tag, key: Any) -> Any:
    """`value`. While it is used, so is `key`, if that is not None."""
    return _tag_p.bind(value, *([] if key is None else [key]), tag=tag)


def read_tag(op: ir.Operation) -> Tag | None:
    if op.name != "stablehlo.convert" or ATTRIBUTE not in op.attributes:
        return None
    fields = json.loads(op.attributes[ATTRIBUTE].value)
    return Tag(**fields | {"manual_axes": tuple(fields["manual_axes"])})


def register_rules() -> None:
    _tag_p.def_impl(lambda value, *_, tag: value)
    _tag_p.def_abstract_eval(lambda value, *_, tag: value)
    ad.primitive_jvps[_tag_p] = _jvp
    ad.primitive_transposes[_tag_p] = _transpose
    _compat.register_batching(_tag_p, _batch)
    mlir.register_lowering(_tag_p, _lower, cacheable=False)


def register_experimental_rules() -> None:
    """For the transforms that JAX loads only on request."""
    if jet := sys.modules.get("jax.experimental.jet"):
        jet.jet_rules[_tag_p] = lambda primals, series, tag: (primals[0], series[0])
    if sparse := sys.modules.get("jax.experimental.sparse.transform"):
        for rules in (sparse.sparse_rules_bcoo, sparse.sparse_rules_bcsr):
            rules[_tag_p] = lambda environment, value, *_, tag: (value,)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, tag: Tag) -> tuple[Any, Any]:
    value, *key = primals
    tangent = tangents[0]
    if key and not isinstance(tangent, ad.Zero):
        tangent = tagged(tangent, Tag("tangent", manual_axes=tag.manual_axes), *key)
    return _tag_p.bind(value, *key, tag=tag.replace(is_differentiated=True)), tangent


def _transpose(cotangent: Any, _: Any, *key: Any, tag: Tag) -> list[Any]:
    if key and not isinstance(cotangent, ad.Zero):
        cotangent = tagged(cotangent, Tag("tangent", manual_axes=tag.manual_axes), *key)
    return [cotangent, *[None] * len(key)]


def _batch(axis: Any, values: Sequence[Any], dims: Sequence[Any], *, tag: Tag) -> tuple[Any, Any]:
    (value, *key), (dim, *key_dim) = values, dims
    has_many_keys = bool(key) and key_dim[0] is not None
    if has_many_keys:
        key = [_one_key(jnp.moveaxis(key[0], key_dim[0], 0))]
    value = _tag_p.bind(value, *key, tag=tag.replace(vmap_depth=tag.vmap_depth + 1))
    if has_many_keys and tag.follows_key and dim is None:
        return _compat.vmap_axis_first(value, None, axis), 0
    return value, dim


def _one_key(keys: jax.Array) -> jax.Array:
    """One key for all lanes. Each lane has its own elements, and so its own noise."""
    lanes = jnp.arange(keys.shape[0], dtype=np.uint32)
    words = jnp.stack(fold_in(keys[:, 0], keys[:, 1], lanes)).sum(axis=1, dtype=np.uint32)
    return jnp.concatenate([words, keys[0, 2:]])


def _lower(ctx: Any, value: ir.Value, *key: ir.Value, tag: Tag) -> list[ir.Value]:
    """Casts that change nothing, so that a module which the passes never see is still right."""

    def identity(operand: ir.Value, tag: Tag) -> ir.Value:
        cast = stablehlo.ConvertOp(operand.type, operand)
        cast.attributes[ATTRIBUTE] = ir.StringAttr.get(json.dumps(dataclasses.asdict(tag)))
        return cast.result

    for words in key:
        identity(words, Tag("key", manual_axes=tag.manual_axes))
    return [_compat.keeping_unreduced(ctx, identity(value, tag))]
