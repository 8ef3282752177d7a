"""Lower, between casts, the primitives that JAX can trace in 16 bits but not lower."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax.interpreters import mlir

from bf16lower import _compat
from bf16lower._lowering.lost_hints import equations_in, keeping_hints
from bf16lower_passes.decisions import PassError

Lowered = TypeVar("Lowered")
_NO_KERNEL = (NotImplementedError, TypeError, ValueError, KeyError)
# By jaxpr and JAX's parameters. Ours are part of the key of JAX's cache, so they must not change.
_chosen: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def lower_with_missing_kernels(
    lower: Callable[[Any], Lowered], jaxpr: Any, parameters: Any
) -> Lowered:
    """`lower(parameters)` or, if that fails, again with rules that fall back on f32."""
    known = _chosen.setdefault(jaxpr, {})
    if (chosen := known.get(parameters)) is None:
        chosen = known[parameters] = keeping_hints(jaxpr, parameters)
    try:
        return lower(chosen)
    except _NO_KERNEL as error:
        if isinstance(error, PassError) or not (rules := _widening_rules(jaxpr, chosen)):
            raise
        with contextlib.suppress(Exception):
            lowered = lower(widening := _compat.with_rules(chosen, rules))
            known[parameters] = widening
            return lowered
        raise


def _widening_rules(body: Any, parameters: Any) -> list[tuple[Any, Any]]:
    """A rule for each primitive of `body` with a 16-bit operand: as it is, or else in f32."""
    primitives = {
        equation.primitive
        for equation, is_leaf in equations_in(body.jaxpr)
        if is_leaf and any(_is_half(variable.aval) for variable in equation.invars)
    }
    return [(each, functools.partial(_lower, each, parameters)) for each in primitives]


def _is_half(aval: Any) -> bool:
    return getattr(aval, "dtype", None) in (jnp.bfloat16, jnp.float16)


def _lower(primitive: Any, parameters: Any, ctx: Any, /, *operands: Any, **params: Any) -> Any:
    def apply(*values: Any) -> list[Any]:
        results = primitive.bind(*values, **params)
        return list(results) if primitive.multiple_results else [results]

    def apply_wide(*values: Any) -> list[Any]:
        results = apply(*(v.astype(jnp.float32) if _is_half(v) else v for v in values))
        return [r.astype(aval.dtype) for r, aval in zip(results, ctx.avals_out, strict=True)]

    plain = _compat.with_parameters(ctx, parameters)
    try:
        results = mlir.lower_fun(apply)(plain, *operands)
    except _NO_KERNEL:
        results = mlir.lower_fun(apply_wide)(plain, *operands)
    ctx.set_tokens_out(plain.tokens_out)
    return results
