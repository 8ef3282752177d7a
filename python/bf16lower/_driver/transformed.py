"""A call under one of JAX's transforms, or inside another decorated function."""

import contextlib
from typing import Any

import jax

from bf16lower._driver.route import Route
from bf16lower._jitting.counter import traced_key
from bf16lower._jitting.forms import Args, Kwargs
from bf16lower._jitting.kept_ops import names_ops
from bf16lower._jitting.policies import get_policy
from bf16lower._lowering import hooks
from bf16lower._lowering.marks import Form
from bf16lower._lowering.records import fall_back
from bf16lower_passes.ir.locations import SETTLED_SCOPE, STATELESS_SCOPE


def call_transformed(
    route: Route, has_own_policy: bool, key: Any, args: Args, kwargs: Kwargs
) -> Any:
    if (boxed := route.box(args, kwargs)).is_needed:
        return boxed.finish(
            call_transformed(route.boxed, has_own_policy, key, boxed.args, boxed.kwargs)
        )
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
