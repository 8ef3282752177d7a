"""Lowering rules that come before JAX's own.

Some write into the IR what the jaxpr says about precision, where JAX's rules would drop it. The
others lower, between casts, the primitives that JAX can trace in 16 bits but not lower.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxprs_in_params
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from bf16lower import _compat
from bf16lower_passes.decisions import PassError
from bf16lower_passes.ir.nodes import Mark

_DROP_THEIR_ALGORITHM = ("conv_general_dilated", "ragged_dot_general")
# Some platforms have no kernel for these, and get a loop of plain arithmetic.
_EXPANDED_SOLVERS = ("tridiagonal_solve", "cholesky_update")
Lowered = TypeVar("Lowered")
_NO_KERNEL = (NotImplementedError, TypeError, ValueError, KeyError)
# By jaxpr and JAX's parameters. Ours are part of the key of JAX's cache, so they must not change.
_chosen: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def lower_with_overrides(lower: Callable[[Any], Lowered], jaxpr: Any, parameters: Any) -> Lowered:
    """`lower(parameters)` or, if that fails, again with rules that fall back on f32."""
    known = _chosen.setdefault(jaxpr, {})
    if (chosen := known.get(parameters)) is None:
        chosen = known[parameters] = _keeping_hints(jaxpr, parameters)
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


def equations_in(jaxpr: Any) -> Iterator[tuple[Any, bool]]:
    """Each equation, however deep, and whether it has none inside it."""
    pending = [jaxpr]
    seen: set[int] = set()
    while pending:
        for equation in pending.pop().eqns:
            nested = list(jaxprs_in_params(equation.params))
            pending += [inner for inner in nested if id(inner) not in seen]
            seen.update(map(id, nested))
            yield equation, not nested


def _keeping_hints(body: Any, parameters: Any) -> Any:
    """Lowering parameters with a rule for each such primitive that `body` has."""
    rules = {}
    for equation, _ in equations_in(body.jaxpr):
        primitive = equation.primitive
        if primitive.name in _EXPANDED_SOLVERS:
            rules[primitive] = functools.partial(_lower_solver, primitive, parameters)
        elif primitive.name in _DROP_THEIR_ALGORITHM and _is_wide(equation.params["precision"]):
            rules[primitive] = functools.partial(_lower_precisely, primitive, parameters)
    return _compat.with_rules(parameters, list(rules.items())) if rules else parameters


def _is_wide(precision: Any) -> bool:
    if isinstance(precision, lax.DotAlgorithmPreset):
        return precision.name.startswith(("F32", "F64", "TF32")) or "_X" in precision.name
    return isinstance(precision, lax.DotAlgorithm)


def _lower_precisely(
    primitive: Any, parameters: Any, ctx: Any, /, *values: Any, **params: Any
) -> Any:
    if _is_wide(params["precision"]):
        params["precision"] = (lax.Precision.HIGHEST,) * 2
    return _lower(primitive, parameters, ctx, values, params)


def _lower_solver(primitive: Any, parameters: Any, ctx: Any, /, *values: Any, **params: Any) -> Any:
    results = _lower(primitive, parameters, ctx, [*map(_marked, values)], params)
    return [*map(_marked, results)]


def _marked(value: ir.Value) -> ir.Value:
    """An op that changes no bit, which XLA deletes."""
    if not isinstance(value.type.element_type, ir.F32Type):
        return value
    identity = stablehlo.ReducePrecisionOp(value, 8, 23)
    identity.attributes[Mark.SOLVER.value] = ir.BoolAttr.get(True)
    return identity.result


def _lower(primitive: Any, parameters: Any, ctx: Any, values: Any, params: dict[str, Any]) -> Any:
    apply = functools.partial(primitive.bind, **params)
    return _emit(apply, primitive.multiple_results, parameters, ctx, values)


def _emit(fun: Any, has_many_results: bool, parameters: Any, ctx: Any, values: Any) -> Any:
    """By the rules of `parameters`, which lack the one that calls this."""
    plain = _compat.with_parameters(ctx, parameters)
    results = mlir.lower_fun(fun, has_many_results)(plain, *values)
    ctx.set_tokens_out(plain.tokens_out)
    return results


def _widening_rules(body: Any, parameters: Any) -> list[tuple[Any, Any]]:
    """A rule for each primitive of `body` with a 16-bit operand: as it is, or else in f32."""
    primitives = {
        equation.primitive
        for equation, is_leaf in equations_in(body.jaxpr)
        if is_leaf and any(_is_half(variable.aval) for variable in equation.invars)
    }
    return [(each, functools.partial(_lower_in_any_way, each, parameters)) for each in primitives]


def _is_half(aval: Any) -> bool:
    return getattr(aval, "dtype", None) in (jnp.bfloat16, jnp.float16)


def _lower_in_any_way(
    primitive: Any, parameters: Any, ctx: Any, /, *values: Any, **params: Any
) -> Any:
    def apply_wide(*values: Any) -> list[Any]:
        results = primitive.bind(*(v.astype("f4") if _is_half(v) else v for v in values), **params)
        pairs = zip(
            results if primitive.multiple_results else [results], ctx.avals_out, strict=True
        )
        return [result.astype(aval.dtype) for result, aval in pairs]

    try:
        return _lower(primitive, parameters, ctx, values, params)
    except _NO_KERNEL:
        return _emit(apply_wide, True, parameters, ctx, values)
