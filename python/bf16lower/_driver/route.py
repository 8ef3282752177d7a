"""How a direct call reaches its jit. One that JAX has cached pays for almost none of this."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from bf16lower._check.checker import Checker
from bf16lower._check.trials import Trials
from bf16lower._compat import MISSED
from bf16lower._jitting import frameworks
from bf16lower._jitting.counter import Counter, Placement, key_of
from bf16lower._jitting.forms import Args, Forms, Kwargs
from bf16lower._lowering.marks import Form
from bf16lower._lowering.records import HOOK_WAS_BYPASSED
from bf16lower._warnings import FALLBACK

# A jit's cached calls, whether they take a key, and where that belongs.
_Shortcut = tuple[Callable[..., Any], bool, Placement]


class Route:
    """One decorator's, under one policy."""

    def __init__(self, forms: Forms, checker: Checker, counter: Counter, may_box: bool) -> None:
        self._first_forms, self.checker, self.may_box = forms, checker, may_box
        self._counter = counter
        # The checker's repairs, the forms under those, and their shortcuts with the latest first.
        self._current: tuple[Any, Forms, list[_Shortcut]] = None, forms, []

    @property
    def forms(self) -> Forms:
        """With any repair."""
        return self._refreshed()[1]

    @cached_property
    def boxed(self) -> "Route":
        """The one for the arguments of a `frameworks.Boxed`."""
        return Route(self._first_forms.boxed, self.checker, self._counter, may_box=False)

    def call(self, key: Any, args: Args, kwargs: Kwargs) -> Any:
        """Each frame on the way to a cached call costs a microsecond, so all of that is here."""
        step, counter, checker = key, self._counter, self.checker
        if key is None:
            with counter.lock:
                step = counter.step
                counter.step = step + 1
        try:
            repairs, _, shortcuts = self._current
            for shortcut in (
                shortcuts if repairs is checker.repairs and checker.calls_left > 1 else ()
            ):
                cached_calls, is_keyed, placement = shortcut
                given = (key_of(step, placement), *args) if is_keyed else args
                returned = cached_calls(*given, **kwargs) if kwargs else cached_calls(*given)
                if returned is not MISSED:
                    checker.calls_left -= 1
                    if shortcut is not shortcuts[0]:
                        _put_first(shortcut, shortcuts)
                    return returned
            if self.holds_nnx_object(args, kwargs):
                boxed = self.box(args, kwargs)
                return boxed.finish(self.boxed.call(step, boxed.args, boxed.kwargs))
            return self._call_uncached(step, args, kwargs)
        except BaseException:
            if key is None:
                counter.give_back(step)
            raise

    def _call_uncached(self, key: Any, args: Args, kwargs: Kwargs, is_counted: bool = False) -> Any:
        checker, (_, forms, shortcuts) = self.checker, self._refreshed()
        call = Trials(forms, args, kwargs, key)  # This traces and lowers a new signature.
        record, returned = call.record, MISSED
        if not is_counted:
            checker.count(call)
            if record.is_watched:
                checker.watch(call)
        if checker.is_due(call):
            with record.lock:  # Other threads wait here for the verdict.
                if self.forms is forms and checker.is_due(call):
                    returned = checker.checked_call(call)
            if returned is MISSED:  # One of them gave it, and may have repaired the function.
                return self._call_uncached(key, args, kwargs, is_counted=True)
        elif record.is_watched:
            returned = call.make()
        else:  # Nothing is left to find out, so JAX may cache it.
            _put_first(
                (call.jit.cached_calls, record.form is Form.KEYED, record.placement), shortcuts
            )
            returned = call.jit.jitted(*call.leading, *args, **kwargs)
        if record.is_watched:
            record.watch.note_results(returned)
        is_bypassed = not (record.mark.is_reached or record.is_replaced)
        if is_bypassed and FALLBACK not in record.mark.warned:
            record.fall_back(HOOK_WAS_BYPASSED)
        return returned

    def holds_nnx_object(self, args: Args, kwargs: Kwargs) -> bool:
        """Such an object is to be updated in place."""
        dynamic = self._first_forms.arguments.dynamic(args, kwargs)
        return self.may_box and frameworks.has_nnx_object(list(dynamic.values()))

    def box(self, args: Args, kwargs: Kwargs) -> frameworks.Boxed:
        traced = self._first_forms.arguments.dynamic(args, kwargs) if self.may_box else {}
        return frameworks.Boxed(args, kwargs, traced)

    def _refreshed(self) -> tuple[Any, Forms, list[_Shortcut]]:
        if (repairs := self.checker.repairs) is not self._current[0]:
            self._current = repairs, self._first_forms.under(**repairs), []
        return self._current


def _put_first(shortcut: _Shortcut, shortcuts: list[_Shortcut]) -> None:
    shortcuts[:] = [shortcut, *(each for each in shortcuts if each != shortcut)]
