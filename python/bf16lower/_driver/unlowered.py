"""What the decorator returns on a JAX whose private names have moved."""

import functools
import types
from collections.abc import Callable
from typing import Any

import jax

from bf16lower._jitting.policies import get_policy
from bf16lower._warnings import warn_of_fallback
from bf16lower_passes.policy import Policy
from bf16lower_passes.report import Report


class UnloweredFunction:
    """`jax.jit`'s function, which also takes the calls that a lowered one takes."""

    def __init__(
        self, fun: Callable[..., Any], policy: Policy | None, options: Any, cause: Exception
    ) -> None:
        functools.update_wrapper(self, fun, updated=())
        self.rounding_step = 0
        self._jitted, self._policy = jax.jit(fun, **options), policy
        self._name = getattr(fun, "__qualname__", repr(fun))
        self._warning = warn_of_fallback(self._name, f"jax {jax.__version__}: {cause}")

    def __call__(self, /, *args: Any, rounding_key: Any = None, **kwargs: Any) -> Any:
        return self._jitted(*args, **kwargs)

    def report(self, /, *args: Any, **kwargs: Any) -> Report:
        return Report(self._name, self._policy or get_policy(), "any target", (self._warning,))

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name == "_jitted":
            raise AttributeError(name)
        return getattr(self._jitted, name)
