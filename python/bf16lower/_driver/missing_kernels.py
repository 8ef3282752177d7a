"""Lower, between casts, the primitives that JAX can trace in 16 bits but not lower."""

import functools
from typing import Any

import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params
from jax.interpreters import mlir

from bf16lower._driver import compat


def widening_rules(body: Any, outer: Any) -> list[tuple[Any, Any]]:
    """A rule for each primitive of `body` with a 16-bit operand: as it is, or else in f32."""
    primitives = set()
    pending = [body.jaxpr]
    while pending:
        for equation in pending.pop().eqns:
            nested = list(jaxprs_in_params(equation.params))
            pending += nested
            if not nested and any(_is_half(variable.aval) for variable in equation.invars):
                primitives.add(equation.primitive)
    return [(each, functools.partial(_lower, each, outer)) for each in primitives]


def _is_half(aval: Any) -> bool:
    return getattr(aval, "dtype", None) in (jnp.bfloat16, jnp.float16)


def _lower(primitive: Any, outer: Any, ctx: Any, /, *operands: Any, **params: Any) -> Any:
    def apply(*values: Any) -> list[Any]:
        results = primitive.bind(*values, **params)
        return list(results) if primitive.multiple_results else [results]

    def apply_wide(*values: Any) -> list[Any]:
        results = apply(*(v.astype(jnp.float32) if _is_half(v) else v for v in values))
        return [r.astype(aval.dtype) for r, aval in zip(results, ctx.avals_out, strict=True)]

    plain = compat.without_overrides(ctx, outer)
    try:
        results = mlir.lower_fun(apply)(plain, *operands)
    except (NotImplementedError, TypeError, ValueError, KeyError):
        results = mlir.lower_fun(apply_wide)(plain, *operands)
    ctx.set_tokens_out(plain.tokens_out)
    return results
