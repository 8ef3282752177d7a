"""The marked functions that `jax.jit` is given, in place of the user's.

JAX caches by the identity of a function, and lets go when the function dies. So all decorators of
one function share these, and they hold it only weakly.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import jax

from bf16lower._jitting.frameworks import paths_before_flattening
from bf16lower._jitting.jit_options import ArgumentOptions, with_leading_key
from bf16lower._jitting.policies import get_policy
from bf16lower._jitting.tagging import call_tagged
from bf16lower._lowering.hooks import enclosing_policy
from bf16lower._lowering.marks import Mark, Settings
from bf16lower._lowering.outermost import NewSignature, gate

_shared: dict[int, dict[Any, Any]] = {}  # By the id of the user's function.


def shared_by_function(fun: Any, key: Any, make: Callable[[], Any]) -> Any:
    """`make()`, once for each `key` while `fun` lives. What it makes must not hold `fun`."""
    if id(fun) not in _shared:
        weakref.finalize(fun, _shared.pop, id(fun), None).atexit = False
    made = _shared.setdefault(id(fun), {})
    return made[key] if key in made else made.setdefault(key, make())


def name_of(fun: Any, attribute: str = "__qualname__") -> str:
    while not hasattr(fun, attribute) and isinstance(fun, functools.partial):
        fun = fun.func
    return str(getattr(fun, attribute, getattr(type(fun), attribute)))


class _Body:
    """Stands for the user's function in JAX's messages, under a marked name."""

    def __init__(self, fun: Any, settings: Settings, arguments: ArgumentOptions) -> None:
        self._fun, self._settings, self._arguments = weakref.ref(fun), settings, arguments
        self.__name__ = Mark(name_of(fun, "__name__"), settings)
        self.__qualname__ = name_of(fun)

    @property
    def __wrapped__(self) -> Any:
        return self._fun()

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def _begin_trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if gate.watcher is not None and gate.watcher.stops_tracing(self.__name__, args, kwargs):
            raise NewSignature
        trees = list(self._arguments.dynamic(args, kwargs).values())
        self.__name__.leaf_paths = paths_before_flattening(trees)


class Bare(_Body):
    """The function as it is. JAX sees the very jaxpr that it would see under `jax.jit`."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._begin_trace(args, kwargs)
        with enclosing_policy(get_policy()):
            return self.__wrapped__(*args, **kwargs)


class Keyless(_Body):
    """The function with tags on its arguments and results."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._begin_trace(args, kwargs)
        return call_tagged(self.__wrapped__, self._settings, self._arguments, None, args, kwargs)


class Keyed(_Body):
    """The same, with the two halves of the rounding key as one more, leading argument."""

    @property
    def __signature__(self) -> inspect.Signature:
        return with_leading_key(self.__wrapped__)

    def __call__(self, halves: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._begin_trace(args, kwargs)
        key = jax.lax.add(*halves)
        return call_tagged(self.__wrapped__, self._settings, self._arguments, key, args, kwargs)
