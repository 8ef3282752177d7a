"""Make an identifier in `keep` or `narrow`, such as "matmul#3", cover that op's derivatives too.

The passes number the ops of the function that they see, and under `grad` that is another function.
A scope does follow an op into its derivatives, so each named op is put into one.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

from bf16lower._lowering.entry import MainFunction
from bf16lower._lowering.marks import without_op_names
from bf16lower_passes.analysis.program import Caller, Program
from bf16lower_passes.declarations import Pipeline
from bf16lower_passes.ir.locations import KEEP_F32_SCOPE, NARROW_SCOPE, name_of
from bf16lower_passes.policy import MEAN_SUFFIX, Policy

_SERIAL = re.compile(r"bf16lower_op_(\d+)")


def names_ops(policy: Policy) -> bool:
    return any(entries != without_op_names(entries) for entries in (policy.keep, policy.narrow))


def keeping(
    run: Callable[..., list[Any]], leaves: Sequence[Any], ask: Callable[..., set[Any]]
) -> Callable[..., list[Any]]:
    """`run`, with the ops that the policy names in their scopes."""
    jaxpr = jax.make_jaxpr(run)(*leaves)
    numbered = _scoped(jaxpr, "bf16lower_op_{}".format, itertools.count())
    scopes = dict(ask(jaxpr_as_fun(numbered), _scopes_by_serial))
    scoped = _scoped(jaxpr, lambda serial: scopes.get(serial, ""), itertools.count())
    return jaxpr_as_fun(scoped)  # type: ignore[no-any-return]


def _scopes_by_serial(
    entry: MainFunction, pipeline: Pipeline, caller: Caller
) -> set[tuple[int, str]]:
    program = Program(entry.module, caller)
    scopes = {
        int(serial): scope
        for scope, names in ((NARROW_SCOPE, pipeline.narrow), (KEEP_F32_SCOPE, pipeline.keep))
        for op, name in program.ids.items()
        if name.rpartition(".")[2] in (each.removesuffix(MEAN_SUFFIX) for each in names)
        for serial in _SERIAL.findall(name_of(op.op.location))
    }
    return set(scopes.items())


def _scoped(jaxpr: Any, scope_of: Callable[[int], str], serials: Any) -> Any:
    """A copy of a jaxpr, open or closed, with a scope round each equation that holds no other."""
    if jaxpr is not getattr(jaxpr, "jaxpr", jaxpr):
        return jaxpr.replace(jaxpr=_scoped(jaxpr.jaxpr, scope_of, serials))

    def visit(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(visit, param))
        return _scoped(param, scope_of, serials) if hasattr(param, "eqns") else param

    equations = []
    for equation in jaxpr.eqns:
        # A custom derivative replaces the body, so only a scope round the whole call reaches it.
        is_custom = equation.primitive.name.startswith("custom_")
        if not is_custom and any(True for _ in jaxprs_in_params(equation.params)):
            equation = equation.replace(params={k: visit(v) for k, v in equation.params.items()})
        elif scope := scope_of(next(serials)):
            source = equation.source_info
            source = source.replace(name_stack=source.name_stack.extend(scope))
            equation = equation.replace(source_info=source)
        equations.append(equation)
    return jaxpr.replace(eqns=equations)
