"""From a call's arguments to the record of their signature."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax

from bf16lower import _compat
from bf16lower._jitting.counter import Placement, abstract_key, key_of
from bf16lower._jitting.forms import Args, Forms, Kwargs
from bf16lower._lowering.marks import Form
from bf16lower._lowering.outermost import record_of
from bf16lower._lowering.records import Record, quietly


class Call:
    """For arguments that `jax.jit` takes. `key` is a step number, a PRNG key, or None for a call
    that is not to be made."""

    def __init__(self, forms: Forms, args: Args, kwargs: Kwargs, key: Any = 0) -> None:
        self.forms, self.args, self.kwargs, self.key = forms, args, kwargs, key
        self.leaves = forms.leaves(args, kwargs)
        form, traced = forms.trace(args, kwargs)
        # A call with effects comes here each time, so it is spared the lookup of JAX's lowering.
        met, places = forms.records.setdefault(traced.jaxpr, {}), places_of(self.leaves)
        if places not in met:
            met[places] = self._lower(Form.KEYED if forms.needs_key(traced) else form)
        self.record = met[places]
        self.jit = forms.jit(self.record.form, len(args))

    @cached_property
    def leading(self) -> tuple[Any, ...]:
        """What its jit takes before the user's arguments."""
        return self._leading(self.record.form, self.record.placement)

    def make(self) -> Any:
        """Make the call. The next one comes here again."""
        return _compat.call_uncached(self.jit.jitted, (*self.leading, *self.args), self.kwargs)

    def _leading(self, form: Form, placement: Placement) -> tuple[Any, ...]:
        if form is not Form.KEYED:
            return ()
        return (abstract_key(placement) if self.key is None else key_of(self.key, placement),)

    def _lower(self, form: Form) -> Record:
        args, kwargs = self.args, self.kwargs
        jit = self.forms.jit(form, len(args))
        wanted = self.forms.placement(args, kwargs) if form is Form.KEYED else None
        for placement in dict.fromkeys([wanted, None]):  # The body may ask for other devices.
            try:
                with quietly():
                    lowered = jit.jitted.lower(*self._leading(form, placement), *args, **kwargs)
                break
            except ValueError as error:
                if form is not Form.KEYED or "incompatible devices" not in str(error):
                    raise
                if placement is None:  # Let JAX say so without the key, in the user's terms.
                    self.forms.plain.lower(*args, **kwargs)
                    raise
        record = record_of(lowered, jit.mark)
        record.form, record.placement = form, placement
        return record


def places_of(leaves: Sequence[Any]) -> tuple[Any, ...]:
    """What tells apart the signatures that have one jaxpr."""
    arrays = (None if isinstance(x, jax.core.Tracer) else x for x in leaves)
    kinds = ((getattr(x, "sharding", None), getattr(x, "committed", None)) for x in arrays)
    return _compat.context_mesh(), *kinds
