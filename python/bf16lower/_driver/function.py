"""The object that stands in for a jitted function."""

import contextlib
import functools
import types
import warnings
from collections.abc import Callable
from typing import Any

import jax

from bf16lower import _compat
from bf16lower._check.checker import Checker
from bf16lower._check.comparison import Comparison, comparison_of
from bf16lower._check.trials import Trials
from bf16lower._driver import pickling
from bf16lower._driver.route import UNUSUAL, Args, Kwargs, NeedsBox, Route
from bf16lower._driver.stages import Convention, Traced
from bf16lower._jitting import bodies, frameworks, jit_options
from bf16lower._jitting.counter import Counter, abstract_key, traced_key
from bf16lower._jitting.forms import Form, Forms
from bf16lower._jitting.kept_ops import names_ops
from bf16lower._jitting.policies import get_policy
from bf16lower._lowering import hooks
from bf16lower._lowering.listeners import quietly
from bf16lower._lowering.marks import Settings
from bf16lower._lowering.outermost import rewriting_of
from bf16lower_passes.ir.locations import SETTLED_SCOPE, STATELESS_SCOPE
from bf16lower_passes.policy import Policy
from bf16lower_passes.report import Report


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
        self._arguments, others = jit_options.split_options(fun, options)
        settings = Settings(bodies.name_of(fun), policy or get_policy(), **choices)
        self._first_forms = Forms(fun, settings, self._arguments, others)
        self._users_fun = fun  # What the check knows is shared by all that stand for this.
        self._routes: dict[tuple[Checker, int], Route] = {}
        self._latest: tuple[Policy | None, Any] = (None, None)
        self._has_warned = False

    @property
    def rounding_step(self) -> int:
        """The step whose noise the next call takes. Save it, and set it to resume."""
        return self._counter.step

    @rounding_step.setter
    def rounding_step(self, step: int) -> None:
        self._counter.set(step)

    @property
    def policy(self) -> Policy:
        """The policy in force for this function, with any repair that the check has made."""
        return self._checker.repaired or self._policy or get_policy()

    def __call__(self, /, *args: Any, rounding_key: Any = None, **kwargs: Any) -> Any:
        policy, route = self._latest
        if rounding_key is None and policy is (self._policy or get_policy()):
            returned = route.call_if_usual(self._counter, args, kwargs, self._call_directly)
            if returned is not UNUSUAL:
                return returned
        return self._call(rounding_key, args, kwargs)

    def trace(self, /, *args: Any, rounding_key: Any = None, **kwargs: Any) -> Traced:
        """As `jax.jit`'s. It needs no key, and does not advance the counter."""
        function, boxed = self._for_arguments(args, kwargs)
        if not boxed.is_needed:
            return Traced(*self._trace(args, kwargs))
        in_boxes = functools.partial(function._trace, boxed.args, boxed.kwargs, is_boxed=True)
        try:
            traced, as_called = self._trace(args, kwargs)
        except TypeError:  # Some leaves must be static, so `jax.jit` would not take these.
            return Traced(*in_boxes())
        if boxed.is_updated:
            _, as_called = in_boxes()
        return Traced(traced, as_called)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """As `jax.jit`'s. The module is the one that the passes have rewritten."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """As `jax.jit`'s."""
        traced = self.trace(*args, **kwargs)
        return frameworks.unboxed(traced.out_info)

    def report(self, /, *args: Any, rounding_key: Any = None, **kwargs: Any) -> Report:
        """What the passes change for these arguments, what they decline, and why."""
        function, boxed = self._for_arguments(args, kwargs)
        with quietly():
            traced = Traced(*function._trace(boxed.args, boxed.kwargs))
            rewriting = rewriting_of(traced.lower())
        if not (rewriting.rounds or self._checker.repairs):
            return rewriting.report
        return self._checker.completed(
            rewriting.report, function._forms(), boxed.args, boxed.kwargs
        )

    def check(self, /, *args: Any, rounding_key: Any = None, **kwargs: Any) -> Comparison:
        """Run the check now, and return what `compare` does. No argument is consumed or changed."""
        key = self._counter.step if rounding_key is None else rounding_key
        trials, own_results = self._trials(args, kwargs, self.policy, key)
        self._checker.check_now(trials)
        return comparison_of(trials.under(policy=self.policy), own_results)

    def clear_cache(self) -> None:
        """As `jax.jit`'s."""
        self._first_forms.clear_cache()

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
        if latest is not policy or route.is_outdated:  # Hashing a policy takes microseconds.
            _, route = self._latest = policy, self._route()
        try:
            return route.call(key, args, kwargs)
        except NeedsBox:
            pass
        function, boxed = self._for_arguments(args, kwargs)
        return boxed.finish(function._call_directly(key, boxed.args, boxed.kwargs))

    def _call_transformed(self, key: Any, args: Args, kwargs: Kwargs) -> Any:
        function, boxed = self._for_arguments(args, kwargs)
        if boxed.is_needed:
            return boxed.finish(function._call_flat(key, boxed.args, boxed.kwargs))
        return self._call_flat(key, args, kwargs)

    def _call_flat(self, key: Any, args: Args, kwargs: Kwargs) -> Any:
        """Under a transform, with arguments that `jax.jit` takes."""
        outer = hooks.enclosing_policy.value
        if outer is not None and self._follows(outer):
            with self._scope_of_state():
                return self._forms().plain(*args, **kwargs)
        forms = self._forms(is_nested=outer is not None, finds_kept_ops=names_ops(self.policy))
        if outer is not None:
            with jax.named_scope(SETTLED_SCOPE), self._scope_of_state():
                jitted = forms.keyless if forms.needs_tags(args, kwargs) else forms.bare
                return jitted(*args, **kwargs)
        form = forms.form_for(args, kwargs)
        if form is Form.KEYED and key is not None:
            return forms.keyed(len(args))(traced_key(key), *args, **kwargs)
        return (forms.bare if form is Form.BARE else forms.keyless)(*args, **kwargs)

    def _scope_of_state(self) -> contextlib.AbstractContextManager[Any]:
        """Tells an enclosing decorator, which does the rounding, that `state=()` was given."""
        has_none = self._choices.get("state") == ()
        return jax.named_scope(STATELESS_SCOPE) if has_none else contextlib.nullcontext()

    def _follows(self, outer: Policy) -> bool:
        """Whether an enclosing decorator's passes can do all that this one's would."""
        has_own = self._policy is not None and not self._choices.get("is_unedited")
        return not has_own and get_policy() == outer

    def _trace(
        self, args: Args, kwargs: Kwargs, is_boxed: bool = False
    ) -> tuple[Any, Callable[[], tuple[Any, Convention]]]:
        """The parts of a `Traced`."""

        def as_called() -> tuple[Any, Convention]:
            if form is not Form.KEYED:
                return traced, Convention(self._counter, is_boxed=is_boxed)
            placement = forms.placement(args, kwargs)
            keyed = forms.keyed(len(args)).trace(abstract_key(placement), *args, **kwargs)
            return keyed, Convention(self._counter, True, placement, is_boxed)

        forms = self._forms()
        form = forms.form_for(args, kwargs)
        traced = (forms.bare if form is Form.BARE else forms.keyless).trace(*args, **kwargs)
        return traced, as_called

    def _trials(
        self, args: Args, kwargs: Kwargs, policy: Policy, key: Any = 0
    ) -> tuple[Trials, Callable[[Any], Any]]:
        """Trials of a call, and what picks the user's results from all that one returns."""
        function, boxed = self._for_arguments(args, kwargs)
        trials = Trials(function._forms(policy=policy), boxed.args, boxed.kwargs, key)
        return trials, boxed.results if boxed.is_needed else lambda returned: returned

    def _warn_of_disabled_jit(self) -> None:
        if self._may_box and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"jit is disabled, so {bodies.name_of(self._fun)} runs as written, without "
                "precision_lower; leave jax.disable_jit to get the lowered function.",
                stacklevel=4,
            )

    @property
    def _checker(self) -> Checker:
        settings = (Checker, self._policy or get_policy(), *self._choices.items())
        checker: Checker = bodies.shared_by_function(self._users_fun, settings, Checker)
        return checker

    def _route(self) -> Route:
        key = (self._checker, self._checker.repairs)
        if key not in self._routes:
            self._routes[key] = Route(self._forms(), self._checker, self._may_box)
        return self._routes[key]

    def _forms(self, **changes: Any) -> Forms:
        state = self._checker.state or self._choices.get("state")
        return self._first_forms.under(**{"policy": self.policy, "state": state} | changes)

    def _for_arguments(
        self, args: Args, kwargs: Kwargs
    ) -> tuple["LoweredFunction", frameworks.Boxed]:
        traced = self._arguments.dynamic(args, kwargs) if self._may_box else {}
        boxed = frameworks.Boxed(args, kwargs, traced)
        return (self._unboxing if boxed.is_needed else self), boxed

    @functools.cached_property
    def _unboxing(self) -> "LoweredFunction":
        function = LoweredFunction(frameworks.pure(self._fun), *self._made_from[1:])
        function._may_box, function._users_fun = False, self._fun
        return function


class UneditedFunction(LoweredFunction):
    """One that a program made with `jax.jit`. Every keyword is the program's own."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        policy, route = self._latest
        if policy is (self._policy or get_policy()):
            returned = route.call_if_usual(self._counter, args, kwargs, self._call_directly)
            if returned is not UNUSUAL:
                return returned
        return self._call(None, args, kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Traced:
        return Traced(*self._trace(args, kwargs))
