"""The jitted forms of one function under one set of settings, and which of them a call needs."""

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax

from bf16lower import _compat
from bf16lower._jitting import frameworks
from bf16lower._jitting.bodies import Body, shared_by_function
from bf16lower._jitting.counter import Placement, placement_beside
from bf16lower._jitting.jit_options import ArgumentOptions, behind_key
from bf16lower._jitting.tagging import is_narrow, may_round
from bf16lower._lowering.marks import Form, MarkedName, Settings
from bf16lower._lowering.records import Record

Args = Sequence[Any]
Kwargs = dict[str, Any]


class Jit(NamedTuple):
    """One form of a function, as `jax.jit` made it."""

    jitted: Any
    cached_calls: Callable[..., Any]  # The same, but only for the calls that it has made before.
    mark: MarkedName


class Forms:
    """Makes each jit when it is first needed."""

    def __init__(
        self,
        fun: Callable[..., Any],
        settings: Settings,
        arguments: ArgumentOptions,
        options: dict[str, Any],
    ) -> None:
        self.fun, self.settings, self.arguments = fun, settings, arguments
        self._options = arguments.as_options(fun) | options
        self._variants: dict[Settings, Forms] = {}  # No cycle, so that `fun` is freed at once.
        self._jits: dict[tuple[Form, int], Jit] = {}
        # The records that its calls have met, by jaxpr and then by shardings.
        self.records = weakref.WeakKeyDictionary[Any, dict[Any, Record]]()

    def under(self, **changes: Any) -> "Forms":
        """The jits of the same function under other settings."""
        settings = self.settings.replace(**changes)
        if settings == self.settings:
            return self
        if settings not in self._variants:
            self._variants[settings] = Forms(self.fun, settings, self.arguments, self._options)
        return self._variants[settings]

    @cached_property
    def boxed(self) -> "Forms":
        """The jits that take the arguments of a `frameworks.Boxed`."""
        return Forms(frameworks.pure(self.fun), self.settings, self.arguments, self._options)

    @cached_property
    def plain(self) -> Any:
        return jax.jit(self.fun, **self._options)

    def jit(self, form: Form, count: int) -> Jit:
        """For `count` positional arguments, not counting a key."""
        key = form, count if form is Form.KEYED else 0
        if key not in self._jits:
            parts = form, self.settings, self.arguments
            body = shared_by_function(self.fun, parts, lambda: Body(self.fun, *parts))
            options = behind_key(self._options, count) if form is Form.KEYED else self._options
            jitted = jax.jit(body, **options)
            self._jits[key] = Jit(jitted, _compat.cached_calls_of(jitted), body.__name__)
        return self._jits[key]

    def leaves(self, args: Args, kwargs: Kwargs) -> list[Any]:
        return jax.tree.leaves(list(self.arguments.dynamic(args, kwargs).values()))

    def form_without_key(self, leaves: Sequence[Any]) -> Form:
        settings, policy = self.settings, self.settings.policy
        needs_tags = (
            policy.rounding == "stochastic"
            or (policy.widen_results and policy.upcast)
            or (settings.state or settings.finds_kept_ops or settings.has_switches)
            or any(map(is_narrow, leaves))
        )
        return Form.KEYLESS if needs_tags else Form.BARE

    def trace(self, args: Args, kwargs: Kwargs) -> tuple[Form, Any]:
        """The simplest form that serves without a key, and its `jax.stages.Traced`."""
        form = self.form_without_key(self.leaves(args, kwargs))
        return form, self.jit(form, 0).jitted.trace(*args, **kwargs)

    def needs_key(self, traced: Any) -> bool:
        return may_round(traced.jaxpr, self.settings)

    def placement(self, args: Args, kwargs: Kwargs) -> Placement:
        dynamic = self.arguments.dynamic(args, kwargs).values()
        return placement_beside([*dynamic, self._options.get("in_shardings")])

    def clear_cache(self) -> None:
        for variant in (*self._variants.values(), *filter(None, [vars(self).get("boxed")])):
            variant.clear_cache()
        for jitted in (self.plain, *(each.jitted for each in self._jits.values())):
            jitted.clear_cache()
