"""The jitted forms of one function under one set of settings, and which of them a call needs."""

from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from functools import cached_property
from typing import Any

import jax

from bf16lower._jitting import bodies
from bf16lower._jitting.counter import Placement, placement_beside
from bf16lower._jitting.jit_options import ArgumentOptions, behind_key
from bf16lower._jitting.tagging import is_bf16, may_round
from bf16lower._lowering.marks import Settings


class Form(IntEnum):
    """Each can stand in for those before it."""

    BARE = auto()
    KEYLESS = auto()
    KEYED = auto()


class Forms:
    def __init__(
        self,
        fun: Callable[..., Any],
        settings: Settings,
        arguments: ArgumentOptions,
        options: dict[str, Any],
    ) -> None:
        self._variants: dict[Settings, Forms] = {}  # No cycle, so that `fun` is freed at once.
        self.fun, self.settings, self.arguments = fun, settings, arguments
        self._options = arguments.as_options(fun) | options
        self._keyed: dict[int, Any] = {}
        policy = settings.policy
        self.always_needs_tags = bool(
            policy.rounding == "stochastic"
            or (policy.widen_results and policy.upcast)
            or settings.state
            or settings.finds_kept_ops
            or settings.has_switches
        )

    def under(self, **changes: Any) -> "Forms":
        """Those of the same function under other settings."""
        settings = self.settings.replace(**changes)
        if settings == self.settings:
            return self
        if settings not in self._variants:
            self._variants[settings] = Forms(self.fun, settings, self.arguments, self._options)
        return self._variants[settings]

    def body(self, kind: Any) -> Any:
        parts = (self.settings, self.arguments)
        return bodies.shared_by_function(self.fun, (kind, *parts), lambda: kind(self.fun, *parts))

    @cached_property
    def plain(self) -> Any:
        return jax.jit(self.fun, **self._options)

    @cached_property
    def bare(self) -> Any:
        return jax.jit(self.body(bodies.Bare), **self._options)

    @cached_property
    def keyless(self) -> Any:
        return jax.jit(self.body(bodies.Keyless), **self._options)

    def keyed(self, count: int) -> Any:
        """For `count` positional arguments after the key."""
        if count not in self._keyed:
            options = behind_key(self._options, count)
            self._keyed[count] = jax.jit(self.body(bodies.Keyed), **options)
        return self._keyed[count]

    def jitted(self, form: Form, count: int) -> Any:
        if form is Form.KEYED:
            return self.keyed(count)
        return self.bare if form is Form.BARE else self.keyless

    def form_for(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Form:
        """The simplest that serves for these arguments. This traces the function."""
        form = Form.KEYLESS if self.needs_tags(args, kwargs) else Form.BARE
        jaxpr = self.jitted(form, len(args)).trace(*args, **kwargs).jaxpr
        return Form.KEYED if may_round(jaxpr, self.settings) else form

    def needs_tags(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        leaves = jax.tree.leaves(list(self.arguments.dynamic(args, kwargs).values()))
        return self.always_needs_tags or any(map(is_bf16, leaves))

    def placement(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Placement:
        dynamic = self.arguments.dynamic(args, kwargs).values()
        return placement_beside([*dynamic, self._options.get("in_shardings")])

    def clear_cache(self) -> None:
        for variant in self._variants.values():
            variant.clear_cache()
        for jitted in (self.plain, self.bare, self.keyless, *self._keyed.values()):
            jitted.clear_cache()
