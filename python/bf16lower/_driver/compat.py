"""Every use of JAX's private modules, and every test of its version.

JAX is imported inside the functions: the passes themselves need only jaxlib.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any


def is_tracing() -> bool:
    return not _core().trace_state_clean()


def is_staging() -> bool:
    """True under jit, scan, cond and remat; false under an eager grad, vmap or shard_map."""
    return bool(_core().unsafe_am_i_under_a_jit())


@functools.cache
def _core() -> Any:
    from jax._src import core

    return core


def guard_constant_folding(declines: Callable[[Any], bool]) -> None:
    """While tracing, leave a constant's cast unfolded if `declines(new_dtype)`."""
    from jax import lax
    from jax._src.interpreters import partial_eval

    fold = partial_eval.const_fold_rules[lax.convert_element_type_p]

    def guarded(consts: Any, params: Any, avals: Any) -> Any:
        return None if declines(params["new_dtype"]) else fold(consts, params, avals)

    partial_eval.const_fold_rules[lax.convert_element_type_p] = guarded


@functools.cache
def _jit_type() -> Any:
    import jax

    return type(jax.jit(abs))


def unwrap_jit(fun: Any) -> tuple[Any, dict[str, Any]]:
    """The function inside `jax.jit(fun, **options)`, and those options with their argument
    numbers and names resolved. Anything else comes back with no options."""
    import jax
    from jax.experimental.layout import Format

    if not isinstance(fun, _jit_type()):
        return fun, {}
    info = fun._jit_info
    names = "static_argnums static_argnames donate_argnums donate_argnames keep_unused"
    options = {name: getattr(info, name) for name in [*names.split(), "device", "backend"]}
    options["compiler_options"] = dict(info.compiler_options_kvs)
    for name in ("in", "out"):
        shardings = getattr(info, f"{name}_shardings_leaves")
        layouts = getattr(info, f"{name}_layouts_leaves")
        kinds = jax.sharding.Sharding | jax.P
        known: list[Any] = [s if isinstance(s, kinds) else None for s in shardings]
        leaves = [s if at is None else Format(at, s) for s, at in zip(known, layouts, strict=True)]
        if any(leaf is not None for leaf in leaves):
            tree = getattr(info, f"{name}_shardings_treedef")
            options[f"{name}_shardings"] = tree.unflatten(leaves)
    return fun._fun, {name: value for name, value in options.items() if value or "shard" in name}


def captured_tracers(traced: Any) -> list[Any]:
    """What a `jax.stages.Traced` closes over. They are the first inputs of its jaxpr."""
    return list(traced._consts)


def is_export(lower_options: dict[str, Any]) -> bool:
    return bool(getattr(lower_options.get("_private_parameters"), "for_export", False))


def prune(jaxpr: Any) -> tuple[Any, list[bool]]:
    """A closed jaxpr without its dead code and unused inputs, and which inputs remain."""
    from jax._src.interpreters import partial_eval
    from jax.extend.core import ClosedJaxpr

    used_outputs = [True] * len(jaxpr.out_avals)
    if ClosedJaxpr is type(jaxpr.jaxpr):
        return partial_eval.dce_jaxpr(jaxpr, used_outputs)
    pruned, used_consts, used = partial_eval.dce_jaxpr_consts(jaxpr.jaxpr, used_outputs)
    consts = [const for const, is_used in zip(jaxpr.consts, used_consts, strict=True) if is_used]
    return ClosedJaxpr(pruned, consts), used


def effects_of(jaxpr: Any) -> Any:
    return _core().positional_effects(jaxpr)


def varying_axes(aval: Any) -> frozenset[str]:
    """The axes of an enclosing `shard_map` along which a value is known to differ."""
    return frozenset(getattr(getattr(aval, "mat", None), "varying", ()))


def batch_jaxpr(jaxpr: Any, axis: Any, batched: Sequence[bool]) -> tuple[Any, list[bool]]:
    """`vmap` over the leading axis of some inputs, and which results gain a leading axis."""
    from jax._src.interpreters import batching

    return batching.batch_jaxpr(jaxpr, axis, list(batched), False)


def lane_axis_first(value: Any, dimension: int | None, axis: Any) -> Any:
    from jax._src.interpreters import batching

    return batching.bdim_at_front(value, dimension, axis.size, axis.explicit_mesh_axis)


def register_ref_discharge(primitive: Any, rebind: Callable[..., Sequence[Any]]) -> None:
    """`rebind(pure_body, *operands, **params)` gives the results, then each ref's last value."""
    from jax._src.state import discharge, types

    takes_context = hasattr(discharge, "DischargeContext")

    def rule(*args: Any, body: Any, **params: Any) -> Any:
        operands = args[1:] if takes_context else args[2:]
        in_avals = args[0].in_avals if takes_context else args[0]
        results = rebind(discharge.discharge_state(body), *operands, body=body, **params)
        count = len(body.out_avals)
        finals = iter(results[count:])
        written = [next(finals) if isinstance(a, types.AbstractRef) else None for a in in_avals]
        return written, results[:count]

    discharge.register_discharge_rule(primitive)(rule)


def ordered_tokens(ctx: Any) -> dict[Any, Any]:
    return dict(ctx.tokens_in.items())


def lower_per_platform(ctx: Any, rule: Any, values: Sequence[Any], **params: Any) -> Any:
    """`rule(platform, ctx, *values, **params)`, for each platform that is being lowered for."""
    from jax._src.interpreters import mlir

    platforms = ctx.platforms or ctx.module_context.platforms
    if len(platforms) == 1:
        return rule(platforms[0], ctx, *values, **params)
    rules: Any = {platform: functools.partial(rule, platform) for platform in platforms}
    ctx.avals_out = list(ctx.avals_out)  # JAX gives an uncached rule a tuple, and fails on it here.
    effects = effects_of(params["body"])
    return mlir.lower_per_platform(ctx, "precision_lower", rules, None, effects, *values, **params)


def lower_jaxpr(
    ctx: Any,
    module: Any,
    jaxpr: Any,
    operands: Sequence[Any],
    dim_vars: Sequence[Any],
    tokens: dict[Any, Any],
    overrides: Sequence[tuple[Any, Any]] = (),
) -> tuple[list[Any], list[Any]]:
    """Emit a closed jaxpr at the insertion point, with its callees going into `module`.

    Returns its results and its tokens.
    """
    from jax._src.interpreters import mlir
    from jaxlib.mlir import ir

    context = _with_overrides(ctx.module_context, overrides).replace(
        module=module,
        ip=ir.InsertionPoint(module.body),
        symbol_table=ir.SymbolTable(module.operation),
        lowering_cache={},
        cached_primitive_lowerings={},
        platforms=ctx.platforms or ctx.module_context.platforms,
    )
    constants = [
        mlir.ir_constant(const, aval=variable.aval)
        for const, variable in zip(jaxpr.consts, jaxpr.jaxpr.constvars, strict=True)
    ]
    results, tokens_out = mlir.jaxpr_subcomp(
        context,
        jaxpr.jaxpr,
        ctx.name_stack,
        mlir.TokenSet(tokens),
        constants,
        *operands,
        dim_var_values=dim_vars,
        const_lowering={},
        outer_traceback=None,
    )
    return list(results), [tokens_out.get(effect) for effect in tokens]


def without_overrides(ctx: Any, like: Any) -> Any:
    """`ctx`, with the lowering rules that are in force in the rule context `like`."""
    parameters = like.module_context.lowering_parameters
    context = ctx.module_context.replace(lowering_parameters=parameters, lowering_cache={})
    return ctx.replace(module_context=context)


def _with_overrides(context: Any, overrides: Sequence[tuple[Any, Any]]) -> Any:
    if not overrides:
        return context
    rules = (*overrides, *(context.lowering_parameters.override_lowering_rules or ()))
    parameters = dataclasses.replace(context.lowering_parameters, override_lowering_rules=rules)
    return context.replace(lowering_parameters=parameters)


def set_tokens(ctx: Any, tokens: dict[Any, Any]) -> None:
    from jax._src.interpreters import mlir

    ctx.set_tokens_out(mlir.TokenSet(tokens))
