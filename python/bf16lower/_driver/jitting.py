"""Wrap a function in `jax.jit` with the user's options, with and without a leading key."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from bf16lower._driver import compat
from bf16lower_passes.policy import Policy, suggest

_JIT_OPTIONS = [name for name in inspect.signature(jax.jit).parameters if name != "fun"]


def resolve_jit_options(
    fun: Callable[..., Any], given: dict[str, Any]
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function inside any `jax.jit`, and that jit's options with `given` over them."""
    for name in given.keys() - set(_JIT_OPTIONS):
        if hasattr(Policy, name):
            remedy = f"pass Policy({name}={given[name]!r})"
            raise TypeError(f"precision_lower has no option {name!r}; {remedy}.")
        known = ["policy", "seed", "state", "target", *_JIT_OPTIONS]
        raise TypeError(f"precision_lower has no option {name!r}; {suggest(name, known)}.")
    fun, options = compat.unwrap_jit(fun)
    resolved = compat.unwrap_jit(jax.jit(fun, **given))[1]
    for kind in ("static", "donate"):  # Numbers and names go together.
        if any(name.startswith(kind) for name in given):
            options = {name: value for name, value in options.items() if kind not in name}
    return fun, options | resolved


class Jits:
    """The jitted forms of one function under one policy, for `count` positional arguments.

    `apply(key, args, kwargs)` does the work.
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        apply: Callable[..., Any],
        options: dict[str, Any],
        count: int,
    ) -> None:
        def keyless(*args: Any, **kwargs: Any) -> Any:
            return apply(None, args, kwargs)

        def keyed(key: Any, /, *args: Any, **kwargs: Any) -> Any:
            return apply(key, args, kwargs)

        functools.update_wrapper(keyless, fun, updated=())
        functools.update_wrapper(keyed, fun, updated=())
        keyed.__signature__ = _with_leading_key(fun)  # type: ignore[attr-defined]
        # Inlined into an outer jit, the passes can read the shardings of that jit's arguments.
        self.keyless = jax.jit(keyless, inline=True, **options)
        self.keyed = jax.jit(keyed, inline=True, **_shifted(options, count))
        self.plain = jax.jit(fun, **options)


def signature_of(fun: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(fun)
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)


def with_rounding_key(fun: Callable[..., Any]) -> inspect.Signature:
    """The signature that users call."""
    key = inspect.Parameter("rounding_key", inspect.Parameter.KEYWORD_ONLY, default=None)
    return _with_parameter(fun, key)


def _with_leading_key(fun: Callable[..., Any]) -> inspect.Signature:
    key = inspect.Parameter("rounding_key", inspect.Parameter.POSITIONAL_ONLY)
    return _with_parameter(fun, key)


def _with_parameter(fun: Callable[..., Any], added: inspect.Parameter) -> inspect.Signature:
    signature = signature_of(fun)
    others = [each for each in signature.parameters.values() if each.name != added.name]
    return signature.replace(parameters=sorted([added, *others], key=lambda each: each.kind))


def _shifted(options: dict[str, Any], count: int) -> dict[str, Any]:
    shifted = dict(options)
    for kind in ("static", "donate"):
        numbers = options.get(f"{kind}_argnums", ())
        shifted[f"{kind}_argnums"] = tuple(n + 1 if n >= 0 else n for n in numbers)
        shifted[f"{kind}_argnames"] = options.get(f"{kind}_argnames", ())
    if "in_shardings" in options:
        shardings = options["in_shardings"]
        if type(shardings) is not tuple:
            static = {n % count for n in options.get("static_argnums", ()) if n < count}
            shardings = (shardings,) * (count - len(static))
        shifted["in_shardings"] = (None, *shardings)
    return shifted
