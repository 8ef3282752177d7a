"""What `jax.jit` returns: its options, its dispatch cache, and the jaxprs that it traces."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from bf16lower._compat.names import private

# What `jax.jit` returns: its options and its dispatch cache.

MISSED = object()  # What `cached_calls_of` returns in place of results.


def unwrap_jit(fun: Any) -> tuple[Any, dict[str, Any]]:
    """The function inside `jax.jit(fun, **options)`, and those options with their argument
    numbers and names resolved. Anything else comes back with no options."""
    from jax.experimental.layout import Format

    if not isinstance(fun, _jit_type()) or fun._jit_info.use_resource_env:  # The latter is pjit.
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


def cached_calls_of(jitted: Any) -> Callable[..., Any]:
    """`jitted` for the calls that its dispatch cache holds. Any other gives `MISSED`, with nothing
    traced or run. Make it together with `jitted`, since `jax.clear_caches` starts a new cache."""
    twin, state = _jit_type().__new__(_jit_type()), jitted.__getstate__()
    if not callable(state["cache_miss"]):
        raise TypeError("a jit has no cache_miss")
    # These are the results, what to put into the cache, and whether to drop the entry.
    twin.__setstate__(state | {"cache_miss": lambda *_, **__: (MISSED, None, True)})
    twin._fun = jitted._fun  # For `jax.debug_nans`.
    return twin  # type: ignore[no-any-return]


def call_uncached(jitted: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a jit, and leave its dispatch cache as it is."""
    return jitted._cache_miss(*args, **kwargs)[0]


@functools.cache
def _jit_type() -> Any:
    return type(jax.jit(abs))


# Reading a traced function.


def captured_tracers(traced: Any) -> list[Any]:
    """What a `jax.stages.Traced` closes over. They are the first inputs of its jaxpr."""
    return list(traced._consts)


def argument_names(jaxpr: Any, count: int) -> list[str]:
    """Of the last `count` inputs of a closed jaxpr."""
    names = jaxpr.jaxpr.debug_info.safe_arg_names(len(jaxpr.in_avals))
    return list(names[len(names) - count :])


def is_derivative(jaxpr: Any) -> bool:
    return jaxpr.jaxpr.debug_info.arg_names is None


def copy_of_jaxpr(jaxpr: Any) -> Any:
    """An equal closed jaxpr, which none of JAX's caches knows."""
    return jaxpr.replace() if jaxpr.jaxpr is jaxpr else jaxpr.replace(jaxpr=jaxpr.jaxpr.replace())


def function_name(jaxpr: Any) -> str:
    return str(jaxpr.jaxpr.debug_info.func_name)


def result_paths(jaxpr: Any) -> Sequence[str]:
    return jaxpr.jaxpr.debug_info.safe_result_paths(len(jaxpr.out_avals))  # type: ignore[no-any-return]


def written_refs(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    """The refs, among a closed jaxpr's constants and its `inputs`, that it writes to."""
    values = dict(zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=False))
    values |= zip(jaxpr.jaxpr.invars, inputs, strict=True)
    kind = private("state.types").WriteEffect
    written = {effect.input for effect in jaxpr.jaxpr.effects if isinstance(effect, kind)}
    return [value for variable, value in values.items() if variable in written]


def hoisted_constants(jaxpr: Any) -> tuple[Any, ...]:
    """The arrays that a closed jaxpr's module takes as leading arguments, if this JAX tells."""
    find = getattr(private("core"), "jaxpr_const_args", None)
    return tuple(array for array, _ in find(jaxpr.jaxpr)) if find else ()


def varying_axes(aval: Any) -> frozenset[str]:
    """The axes of an enclosing `shard_map` along which a value is known to differ."""
    return frozenset(getattr(getattr(aval, "mat", None), "varying", ()))
