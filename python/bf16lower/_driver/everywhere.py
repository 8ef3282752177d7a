"""Lower the jitted functions that other people's code makes."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from bf16lower import _compat
from bf16lower._lowering import hooks
from bf16lower._lowering.fallback import warn_of_fallback
from bf16lower_passes.policy import Policy, as_policy

_OURS_OR_JAXS = ("jax", "bf16lower", "bf16lower_kernels", "bf16lower_passes")

_replacements: list[Callable[..., Any]] = []  # The innermost block's last.


def everywhere(policy: Policy | str | None = None) -> contextlib.AbstractContextManager[None]:
    """Lower each function that `jax.jit` makes, in any thread, until the `with` block ends.

    They stay lowered after it. With no policy, each call uses the policy in force.
    """
    chosen = None if policy is None else as_policy(policy)
    return replacing_jit(functools.partial(_lower_unedited, chosen))


@contextlib.contextmanager
def replacing_jit(replacement: Callable[..., Any]) -> Iterator[None]:
    """Call `replacement(fun, **options)` for each `jax.jit` that JAX itself does not ask for."""
    if (cause := hooks.install()) is not None:
        warn_of_fallback("each jitted function", cause)
        yield
        return
    _install()
    _replacements.append(replacement)
    try:
        yield
    finally:
        _replacements.remove(replacement)


@functools.cache
def _install() -> None:
    _compat.wrap_making_of_jits(_make_jit)


def _make_jit(jax_function: Callable[..., Any], fun: Any, **options: Any) -> Any:
    from bf16lower._jitting.jit_options import without_defaults

    is_programs = _caller_of_jit().partition(".")[0] not in _OURS_OR_JAXS
    if not (_replacements and is_programs and callable(fun)) or options.pop("use_resource_env"):
        return jax_function(fun, **{"use_resource_env": True} | options)
    return _replacements[-1](fun, **without_defaults(options))


def _caller_of_jit() -> str:
    """The name of the module that called `jax.jit`, past that function's own frames."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        module = frame.f_globals.get("__name__") or ""
        is_jit = module.startswith("jax.") and frame.f_code.co_qualname.split(".")[0] == "jit"
        if not (is_jit or module.endswith("traceback_util")):
            return module
    return ""


def _lower_unedited(policy: Policy | None, fun: Any, **options: Any) -> Any:
    from bf16lower._driver.function import UneditedFunction
    from bf16lower._jitting.bodies import shared_by_function
    from bf16lower._jitting.counter import Counter

    # A loop that calls `jax.jit(step)(...)` must not get step 0's noise each time.
    counter = shared_by_function(fun, Counter, Counter)
    return UneditedFunction(fun, policy, {"is_unedited": True}, options, counter)
