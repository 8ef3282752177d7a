"""Write into the IR what the jaxpr says about precision, where JAX's own rules would drop it."""

import functools
from collections.abc import Iterator
from typing import Any

from jax import lax
from jax.extend.core import jaxprs_in_params
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from bf16lower import _compat
from bf16lower_passes.ir.marks import Mark

_DROP_THEIR_ALGORITHM = ("conv_general_dilated", "ragged_dot_general")
# Some platforms have no kernel for these, and get a loop of plain arithmetic.
_EXPANDED_SOLVERS = ("tridiagonal_solve", "cholesky_update")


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


def keeping_hints(body: Any, parameters: Any) -> Any:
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
    plain = _compat.with_parameters(ctx, parameters)
    return mlir.lower_fun(apply, primitive.multiple_results)(plain, *values)
