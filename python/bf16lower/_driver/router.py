"""Send each call its way: by the policy in force, and by whether a transform is tracing it."""

import contextlib
import functools
from typing import Any

import jax

from bf16lower import _compat
from bf16lower._check import transformed
from bf16lower._check.checker import Checker
from bf16lower._driver.route import Route
from bf16lower._jitting.bodies import shared_by_function
from bf16lower._jitting.counter import Counter, traced_key
from bf16lower._jitting.forms import Args, Forms, Kwargs
from bf16lower._jitting.kept_ops import names_ops
from bf16lower._jitting.policies import get_policy
from bf16lower._lowering import hooks
from bf16lower._lowering.marks import Form
from bf16lower._lowering.records import fall_back
from bf16lower._warnings import warn
from bf16lower_passes.ir.locations import SETTLED_SCOPE, STATELESS_SCOPE
from bf16lower_passes.policy import Policy


class Router:
    """One decorator's. With no `policy`, each call uses the one in force."""

    def __init__(self, forms: Forms, policy: Policy | None, counter: Counter) -> None:
        self._forms, self._policy, self._counter = forms, policy, counter
        self._is_edited = not forms.settings.is_unedited
        self._routes: dict[Policy, Route] = {}
        self._latest: tuple[Policy | None, Any] = None, None
        self._is_top_level, self._config = _compat.top_level_test(), jax.config
        self._has_warned = False

    def call(self, key: Any, args: Args, kwargs: Kwargs) -> Any:
        policy, route = self._latest
        if policy is not (self._policy or get_policy()):  # Hashing a policy takes microseconds.
            route = self.route()
        if self._config.jax_disable_jit:  # type: ignore[attr-defined]
            self._warn_of_disabled_jit()
            return route.forms.plain(*args, **kwargs)
        if self._is_top_level() or not _compat.is_tracing():
            return route.call(key, args, kwargs)
        call = functools.partial(_transformed, route, self._policy is not None and self._is_edited)
        if _compat.is_staging():  # The counter would be frozen into the trace.
            return call(key, args, kwargs)
        transformed.install()
        return self._counter.count(call, key, args, kwargs)

    def route(self) -> Route:
        """The one for the policy in force."""
        policy = self._policy or get_policy()
        if (route := self._routes.get(policy)) is None:
            forms = self._forms.under(policy=policy)
            checker = shared_by_function(forms.fun, (Checker, forms.settings), Checker)
            route = Route(forms, checker, self._counter, may_box=self._is_edited)
            route = self._routes.setdefault(policy, route)
        self._latest = policy, route
        return route

    def _warn_of_disabled_jit(self) -> None:
        if self._is_edited and not self._has_warned:
            self._has_warned = True
            warn(
                f"jit is disabled, so {self._forms.settings.name} runs as written, without "
                "precision_lower; leave jax.disable_jit to get the lowered function.",
                UserWarning,
            )


def _transformed(route: Route, has_own_policy: bool, key: Any, args: Args, kwargs: Kwargs) -> Any:
    """A call under one of JAX's transforms, or inside another decorated function."""
    if (boxed := route.box(args, kwargs)).is_needed:
        returned = _transformed(route.boxed, has_own_policy, key, boxed.args, boxed.kwargs)
        return boxed.finish(returned)
    forms, outer = route.forms, hooks.enclosing_policy.value
    # An enclosing decorator does the rounding, so it must know of `state=()`.
    is_stateless = outer is not None and forms.settings.state == ()
    with jax.named_scope(STATELESS_SCOPE) if is_stateless else contextlib.nullcontext():
        if outer is not None and not has_own_policy and get_policy() == outer:
            return forms.plain(*args, **kwargs)  # Its passes can do all that ours would.
        finds_kept_ops = names_ops(forms.settings.policy)
        forms = forms.under(is_nested=outer is not None, finds_kept_ops=finds_kept_ops)
        form = forms.form_without_key(forms.leaves(args, kwargs))
        jit = forms.jit(form, len(args))
        if fault := hooks.fault_under_transforms():
            fall_back(jit.mark, fault)
        if outer is not None:
            with jax.named_scope(SETTLED_SCOPE):
                return jit.jitted(*args, **kwargs)
        if not forms.needs_key(jit.jitted.trace(*args, **kwargs)):
            return jit.jitted(*args, **kwargs)
        if key is None:  # The passes look for a step counter of the program's own.
            return forms.jit(Form.KEYLESS, len(args)).jitted(*args, **kwargs)
        return forms.jit(Form.KEYED, len(args)).jitted(traced_key(key), *args, **kwargs)
