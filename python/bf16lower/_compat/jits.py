"""What `jax.jit` returns: its options and its dispatch cache."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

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
