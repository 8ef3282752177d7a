"""Lower the jits, pmaps and loops that other people's code makes."""

import contextlib
import functools
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax

from bf16lower import _compat
from bf16lower._jitting.counter import Counter
from bf16lower._lowering import hooks
from bf16lower._warnings import warn_of_fallback
from bf16lower_passes.policy import Policy, as_policy

_OURS_OR_JAXS = ("jax", "bf16lower", "bf16lower_kernels", "bf16lower_passes")

_replacements: list[Callable[..., Any]] = []  # The innermost block's last.
_installing = threading.Lock()


def everywhere(policy: Policy | str | None = None) -> contextlib.AbstractContextManager[None]:
    """Lower each function that `jax.jit` or `jax.pmap` makes, and each `scan` or `while_loop` that
    runs outside of those, in any thread, until the `with` block ends.

    The functions stay lowered after it. With no policy, each call uses the policy in force.
    """
    chosen = None if policy is None else as_policy(policy)
    return replacing_jit(_Unedited(chosen))


@dataclass(frozen=True)
class _Unedited:
    """Stands in for `jax.jit`."""

    policy: Policy | None

    def __call__(self, fun: Any, **options: Any) -> Any:
        # Only a JAX that we can follow is sure to have what these import.
        from bf16lower._driver.function import UneditedFunction
        from bf16lower._jitting.bodies import shared_by_function

        # A loop that calls `jax.jit(step)(...)` must not get step 0's noise each time.
        counter = shared_by_function(fun, Counter, Counter)
        return UneditedFunction(fun, self.policy, {"is_unedited": True}, options, counter)

    def in_place_of(self, jitted: Any, name: str, counter: Counter) -> Any:
        """For a jit that JAX makes and caches for itself. Ours lasts as long as that."""
        from bf16lower._driver.function import UneditedFunction

        made = vars(jitted).setdefault("bf16lower", {})
        if self not in made:
            inner, options = _compat.unwrap_jit(jitted)
            choices = {"is_unedited": True, "name": name}
            made[self] = UneditedFunction(inner, self.policy, choices, options, counter)
        return made[self]


@contextlib.contextmanager
def replacing_jit(replacement: Callable[..., Any]) -> Iterator[None]:
    """Call `replacement(fun, **options)` for each `jax.jit` that JAX itself does not ask for."""
    if (cause := hooks.install()) is not None:
        warn_of_fallback("each jitted function", cause)
        yield
        return
    with _installing:
        _install()
    _replacements.append(replacement)
    try:
        yield
    finally:
        _replacements.remove(replacement)


@functools.cache
def _install() -> None:
    _compat.wrap_making_of_jits(_make_jit)
    try:
        _compat.require(_compat.PMAP_NAMES)
        _compat.wrap_pmaps(_wrapper_for_pmap)
    except (AttributeError, ImportError) as error:
        warn_of_fallback("each jax.pmap", error)
    try:
        _compat.require(_compat.LOOP_NAMES)
        for primitive, body in ((jax.lax.scan_p, "jaxpr"), (jax.lax.while_p, "body_jaxpr")):
            # A body is often a new function in each call, so all loops of a kind share a counter.
            lower = functools.partial(_lower_loop, primitive.name, body, Counter())
            _compat.wrap_eager_calls(primitive, lower)
    except (AttributeError, ImportError) as error:
        warn_of_fallback("each loop outside a jit", error)


def _in_force() -> _Unedited | None:
    return next((each for each in _replacements[-1:] if isinstance(each, _Unedited)), None)


def _wrapper_for_pmap(fun: Any) -> Callable[[Any], Any] | None:
    from bf16lower._jitting.bodies import name_of, shared_by_function

    if (unedited := _in_force()) is None:
        return None
    name, counter = name_of(fun), shared_by_function(fun, Counter, Counter)
    return lambda jitted: _Mapped(unedited.in_place_of(jitted, name, counter))


@dataclass(frozen=True)
class _Mapped:
    """What `jax.pmap` uses of a jit. It builds its own stages, which know nothing of a key."""

    function: Any

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def trace(self, *args: Any) -> Any:
        return types.SimpleNamespace(lower=self.function.trace(*args).lower_without_key)


def _lower_loop(kind: str, body: str, counter: Counter, jitted: Any, /, **params: Any) -> Any:
    # A lowered function runs its body eagerly only to find a NaN, or to fold a constant.
    is_eager = jax.config.jax_disable_jit or hooks.enclosing_policy.value is not None  # type: ignore[attr-defined]
    if (unedited := _in_force()) is None or is_eager:
        return None
    name = f"{kind} of {_compat.function_name(params[body])}"
    return unedited.in_place_of(jitted, name, counter)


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
