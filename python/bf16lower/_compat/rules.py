"""What our batching and lowering rules need, and the parameters of a lowering."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jaxlib.mlir import ir

from bf16lower._compat.names import private


def register_batching(primitive: Any, rule: Callable[..., Any]) -> None:
    private("interpreters.batching").fancy_primitive_batchers[primitive] = rule


def vmap_axis_first(value: Any, dimension: int | None, axis: Any) -> Any:
    move = private("interpreters.batching").bdim_at_front
    return move(value, dimension, axis.size, axis.explicit_mesh_axis)


def lower_per_platform(ctx: Any, rule: Any, values: Sequence[Any], **params: Any) -> Any:
    """`rule(platform, ctx, *values, **params)`, for each platform that is being lowered for."""
    platforms = ctx.platforms or ctx.module_context.platforms
    if len(platforms) == 1:
        return rule(platforms[0], ctx, *values, **params)
    rules: Any = {platform: functools.partial(rule, platform) for platform in platforms}
    ctx.avals_out = list(ctx.avals_out)  # JAX gives an uncached rule a tuple, and fails on it here.
    effects = private("core").positional_effects(params["jaxpr"])
    lower = private("interpreters.mlir").lower_per_platform
    return lower(ctx, "precision_lower", rules, None, effects, *values, **params)


def devices_in(context: Any) -> list[Any]:
    """Return the devices that this lowering context names."""
    axes = context.axis_context
    assigned = getattr(axes, "device_assignment", None) or (None,)
    meshes = [getattr(axes, name, None) for name in ("abstract_mesh", "mesh")]
    return [assigned[0], *(mesh.abstract_mesh.abstract_device for mesh in meshes if mesh)]


def functions_made_for(ctx: Any) -> dict[Any, Any]:
    """A cache that lasts while one module is written."""
    return ctx.module_context.cached_primitive_lowerings  # type: ignore[no-any-return]


def context_for(module: ir.Module, ctx: Any, parameters: Any) -> Any:
    """A module context like `ctx`'s, with no caches, whose new functions go into `module`."""
    return ctx.module_context.replace(
        module=module,
        ip=ir.InsertionPoint(module.body),
        symbol_table=ir.SymbolTable(module.operation),
        lowering_cache={},
        cached_primitive_lowerings={},
        lowering_parameters=parameters,
        platforms=ctx.platforms or ctx.module_context.platforms,
    )


def keeping_unreduced(ctx: Any, result: ir.Value) -> ir.Value:
    """JAX wants each op that gives a partial sum to end in a constraint that says so."""
    (aval,) = ctx.avals_out
    constrain = private("interpreters.mlir").lower_with_sharding_in_types
    return constrain(ctx, result, aval) if aval.sharding.spec.unreduced else result


def give_tokens_a_sharding(ctx: Any) -> None:
    """In jax 0.11.2, a jit inside another asks each result for its sharding, even a token."""
    core = private("core")
    if any(aval is core.abstract_token for aval in ctx.avals_out):
        token = core.AbstractToken()
        token.sharding = core.ShapedArray((), bool).sharding
        ctx.avals_out = [token if aval is core.abstract_token else aval for aval in ctx.avals_out]


def with_rules(parameters: Any, rules: Sequence[tuple[Any, Any]]) -> Any:
    """Lowering parameters under which `rules` come before JAX's own."""
    overrides = (*rules, *(parameters.override_lowering_rules or ()))
    return dataclasses.replace(parameters, override_lowering_rules=overrides)


def with_parameters(ctx: Any, parameters: Any) -> Any:
    context = ctx.module_context.replace(lowering_parameters=parameters, lowering_cache={})
    return ctx.replace(module_context=context)


def is_export(lower_options: dict[str, Any]) -> bool:
    return bool(getattr(lower_options.get("_private_parameters"), "for_export", False))


def is_for_export(lowering_parameters: Any) -> bool:
    return bool(lowering_parameters.for_export)
