"""The object that stands in for a jitted function."""

import functools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax

from bf16lower import _compat
from bf16lower._driver import pickling
from bf16lower._driver.stages import Traced
from bf16lower._jitting import bodies, frameworks, jit_options
from bf16lower._jitting.counter import Counter, Placement, abstract_key, key_of, traced_key
from bf16lower._jitting.forms import Forms
from bf16lower._jitting.kept_ops import names_ops
from bf16lower._jitting.policies import get_policy
from bf16lower._jitting.tagging import may_round
from bf16lower._lowering import hooks
from bf16lower._lowering.listeners import collecting_reports
from bf16lower._lowering.marks import Mark, Settings
from bf16lower._lowering.outermost import NewSignature, gate
from bf16lower_passes.ir.locations import SETTLED_SCOPE
from bf16lower_passes.policy import Policy
from bf16lower_passes.report import Report

Args = Sequence[Any]
Kwargs = dict[str, Any]


class _Route:
    """How direct calls under one policy go. It starts as `jax.jit` would, and changes only when a
    signature that JAX has not seen turns out to need more."""

    def __init__(self, forms: Forms, may_box: bool) -> None:
        self.forms = forms
        self.is_keyed = forms.always_needs_tags
        self.is_boxed = False
        self.placement: Placement = None
        self._may_box = may_box
        self._bare_mark, self._keyed_mark = (
            forms.body(kind).__name__ for kind in (bodies.Bare, bodies.Keyed)
        )

    def stops(self, mark: Mark, seen: Any) -> bool:
        """`seen` is a call's arguments, as it starts to be traced, or its jaxpr."""
        if mark is not self._bare_mark:
            return mark is self._keyed_mark  # The key may belong on other devices now.
        if isinstance(seen, tuple):
            return self.forms.needs_tags(*seen) or self.needs_box(*seen)
        self.is_keyed |= may_round(seen, self.forms.settings)
        return self.is_keyed

    def needs_box(self, args: Args, kwargs: Kwargs) -> bool:
        dynamic = self.forms.arguments.dynamic(args, kwargs)
        return self._may_box and frameworks.has_nnx_object(list(dynamic.values()))

    def update(self, args: Args, kwargs: Kwargs) -> None:
        self.is_boxed |= self.needs_box(args, kwargs)
        self.is_keyed |= self.forms.needs_tags(args, kwargs)
        self.placement = self.forms.placement(args, kwargs)

    def call(self, key: Any, args: Args, kwargs: Kwargs) -> Any:
        if self.is_keyed:
            return self.forms.keyed(len(args))(key_of(key, self.placement), *args, **kwargs)
        return self.forms.bare(*args, **kwargs)


class LoweredFunction:
    """What `precision_lower` returns: a jitted function that goes through the passes."""

    def __init__(
        self,
        fun: Callable[..., Any],
        policy: Policy | None,
        choices: dict[str, Any],
        options: dict[str, Any],
        counter: Counter,
    ) -> None:
        """`choices` are fields of `Settings`, and `options` are those of `jax.jit`."""
        functools.update_wrapper(self, fun, updated=())
        self._made_from = (fun, policy, choices, options, counter)
        self._fun, self._policy, self._choices, self._counter = fun, policy, choices, counter
        self._may_box = not choices.get("is_unedited")
        if self._may_box:
            self.__signature__ = jit_options.with_rounding_key(fun)  # Equinox checks against it.
        self._arguments, self._options = jit_options.split_options(fun, options)
        self._all_forms: dict[Settings, Forms] = {}
        self._routes: dict[Policy, _Route] = {}
        self._latest: tuple[Policy | None, Any] = (None, None)
        self._has_warned = False

    @property
    def rounding_step(self) -> int:
        """The step whose noise the next call takes. Save it, and set it to resume."""
        return self._counter.step

    @rounding_step.setter
    def rounding_step(self, step: int) -> None:
        self._counter.set(step)

    def __call__(self, /, *args: Any, rounding_key: Any = None, **kwargs: Any) -> Any:
        return self._call(rounding_key, args, kwargs)

    def trace(self, /, *args: Any, rounding_key: Any = None, **kwargs: Any) -> Traced:
        """As `jax.jit`'s. It needs no key, and does not advance the counter."""
        function, boxed = self._for_arguments(args, kwargs)
        return function._trace(function._forms(), boxed.args, boxed.kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """As `jax.jit`'s. The module is the one that the passes have rewritten."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """As `jax.jit`'s."""
        return self.trace(*args, **kwargs).out_info

    def report(self, /, *args: Any, rounding_key: Any = None, **kwargs: Any) -> Report:
        """What the passes change for these arguments, what they decline, and why."""
        function, boxed = self._for_arguments(args, kwargs)
        return function._report(function._forms(), boxed.args, boxed.kwargs)

    def clear_cache(self) -> None:
        """As `jax.jit`'s."""
        for forms in self._all_forms.values():
            forms.clear_cache()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        """What libraries read from a jitted function: its own attributes, and the function's."""
        if name.startswith("__") or "_routes" not in vars(self):
            raise AttributeError(name)
        if name in getattr(self._fun, "__dict__", ()):
            return getattr(self._fun, name)
        return getattr(self._forms().bare, name)

    def __repr__(self) -> str:
        return f"<precision_lower of {bodies.name_of(self._fun)}>"

    def __reduce__(self) -> Any:
        return pickling.reduce(self, self._made_from)

    def __setstate__(self, state: Any) -> None:
        hooks.install()
        pickling.restore(self, state)

    def __copy__(self) -> "LoweredFunction":
        return self

    def __deepcopy__(self, _: Any) -> "LoweredFunction":
        return self

    @functools.cached_property
    def _recipe(self) -> pickling.Recipe:
        return pickling.recipe_for(self, self._made_from)

    def _call(self, key: Any, args: Args, kwargs: Kwargs) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            self._warn_of_disabled_jit()
            return self._forms().plain(*args, **kwargs)
        call = self._call_directly
        if _compat.is_tracing():
            if key is None and _compat.is_staging():  # The counter would be frozen into the trace.
                return self._call_transformed(None, args, kwargs)
            call = self._call_transformed
        if key is not None:
            return call(key, args, kwargs)
        step = self._counter.take()
        try:
            return call(step, args, kwargs)
        except BaseException:
            self._counter.give_back(step)
            raise

    def _call_directly(self, key: Any, args: Args, kwargs: Kwargs) -> Any:
        policy = self._policy or get_policy()
        latest, route = self._latest
        if latest is not policy:  # Hashing a policy takes microseconds.
            route = self._route(policy)
        if route.is_boxed and route.needs_box(args, kwargs):
            function, boxed = self._for_arguments(args, kwargs)
            return boxed.finish(function._call_directly(key, boxed.args, boxed.kwargs))
        outer, gate.stops = gate.stops, route.stops
        try:
            return route.call(key, args, kwargs)
        except NewSignature:
            pass
        finally:
            gate.stops = outer
        was_keyed = route.is_keyed
        route.update(args, kwargs)
        if route.needs_box(args, kwargs) or not was_keyed:
            return self._call_directly(key, args, kwargs)
        return route.call(key, args, kwargs)

    def _call_transformed(self, key: Any, args: Args, kwargs: Kwargs) -> Any:
        function, boxed = self._for_arguments(args, kwargs)
        if boxed.is_needed:
            return boxed.finish(function._call_flat(key, boxed.args, boxed.kwargs))
        return self._call_flat(key, args, kwargs)

    def _call_flat(self, key: Any, args: Args, kwargs: Kwargs) -> Any:
        """Under a transform, with arguments that `jax.jit` takes."""
        outer = hooks.enclosing_policy.value
        if outer is not None and self._follows(outer):
            return self._forms().plain(*args, **kwargs)
        policy = self._policy or get_policy()
        forms = self._forms(is_nested=outer is not None, finds_kept_ops=names_ops(policy))
        if outer is not None:
            with jax.named_scope(SETTLED_SCOPE):
                jitted = forms.keyless if forms.needs_tags(args, kwargs) else forms.bare
                return jitted(*args, **kwargs)
        if not (forms.needs_tags(args, kwargs) or self._bare_may_round(forms, args, kwargs)):
            return forms.bare(*args, **kwargs)
        if key is None:
            return forms.keyless(*args, **kwargs)
        return forms.keyed(len(args))(traced_key(key), *args, **kwargs)

    def _follows(self, outer: Policy) -> bool:
        """Whether an enclosing decorator's passes can do all that this one's would."""
        has_own = self._policy is not None and not self._choices.get("is_unedited")
        return not has_own and get_policy() == outer

    @staticmethod
    def _bare_may_round(forms: Forms, args: Args, kwargs: Kwargs) -> bool:
        return may_round(forms.bare.trace(*args, **kwargs).jaxpr, forms.settings)

    def _trace(self, forms: Forms, args: Args, kwargs: Kwargs) -> Traced:
        if not forms.needs_tags(args, kwargs):
            traced = forms.bare.trace(*args, **kwargs)
            if not may_round(traced.jaxpr, forms.settings):
                return Traced(traced, self._counter)
        traced = forms.keyless.trace(*args, **kwargs)

        def trace_keyed() -> tuple[Any, Placement]:
            placement = forms.placement(args, kwargs)
            return forms.keyed(len(args)).trace(abstract_key(placement), *args, **kwargs), placement

        rounds = may_round(traced.jaxpr, forms.settings)
        return Traced(traced, self._counter, trace_keyed if rounds else None)

    def _report(self, forms: Forms, args: Args, kwargs: Kwargs) -> Report:
        with collecting_reports() as reports:
            self._trace(forms, args, kwargs).lower()
        decisions = tuple(d for report in reversed(reports) for d in report.decisions)
        return Report(forms.settings.name, forms.settings.policy, reports[-1].target, decisions)

    def _warn_of_disabled_jit(self) -> None:
        if self._may_box and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"jit is disabled, so {bodies.name_of(self._fun)} runs as written, without "
                "precision_lower; leave jax.disable_jit to get the lowered function.",
                stacklevel=4,
            )

    def _route(self, policy: Policy) -> _Route:
        if policy not in self._routes:
            self._routes[policy] = _Route(self._forms(policy=policy), self._may_box)
        self._latest = policy, self._routes[policy]
        return self._routes[policy]

    def _forms(self, **changes: Any) -> Forms:
        given = {"policy": self._policy or get_policy(), **self._choices, **changes}
        settings = Settings(bodies.name_of(self._fun), **given)
        if settings not in self._all_forms:
            self._all_forms[settings] = Forms(self._fun, settings, self._arguments, self._options)
        return self._all_forms[settings]

    def _for_arguments(
        self, args: Args, kwargs: Kwargs
    ) -> tuple["LoweredFunction", frameworks.Boxed]:
        traced = self._arguments.dynamic(args, kwargs) if self._may_box else {}
        boxed = frameworks.Boxed(args, kwargs, traced)
        return (self._unboxing if boxed.is_needed else self), boxed

    @functools.cached_property
    def _unboxing(self) -> "LoweredFunction":
        function = LoweredFunction(frameworks.pure(self._fun), *self._made_from[1:])
        function._may_box = False
        return function


class UneditedFunction(LoweredFunction):
    """One that a program made with `jax.jit`. Every keyword is the program's own."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(None, args, kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Traced:
        return self._trace(self._forms(), args, kwargs)
