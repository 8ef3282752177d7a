"""How direct calls under one policy reach a jit.

They start as `jax.jit`'s would. Only a signature that JAX has not seen gets a look, so a call
that hits JAX's dispatch cache pays for none of this.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from bf16lower import _compat
from bf16lower._check.checker import Checker
from bf16lower._check.trials import Trials
from bf16lower._check.watching import Watch
from bf16lower._jitting import bodies, frameworks
from bf16lower._jitting.counter import Counter, Placement, key_of, key_of_step
from bf16lower._jitting.forms import Form, Forms
from bf16lower._jitting.tagging import may_round
from bf16lower._lowering.listeners import quietly
from bf16lower._lowering.marks import Mark
from bf16lower._lowering.outermost import NewSignature, Rewriting, gate, rewriting_of

Args = Sequence[Any]
Kwargs = dict[str, Any]
UNUSUAL = object()
_NO_CALL = (-1, None, False)


class NeedsBox(Exception):
    """The arguments hold a Flax NNX object, which is to be updated in place."""


class _Thread(threading.local):
    call: tuple[Args, Kwargs] = ((), {})  # The arguments that are at the gate.


class Route:
    def __init__(self, forms: Forms, checker: Checker, may_box: bool) -> None:
        self._forms, self._checker, self._may_box = forms, checker, may_box
        self._form = Form.KEYLESS if forms.always_needs_tags else Form.BARE
        self._placement: Placement = None
        self._has_met_nnx = False
        self._met: weakref.WeakSet[Rewriting] = weakref.WeakSet()
        self._thread = _Thread()
        self._repairs = checker.repairs
        policy = forms.settings.policy
        self._checks = policy.check != "off"
        self._period = policy.check_every if self._checks else None
        self._calls_since_check = 0
        self._is_top_level = _compat.top_level_test()
        # Of the last call: how many arguments it had, its jit, and whether that takes a key.
        self._usual: tuple[int, Any, bool] = _NO_CALL
        kinds = {bodies.Bare: Form.BARE, bodies.Keyless: Form.KEYLESS, bodies.Keyed: Form.KEYED}
        self._marks = {forms.body(kind).__name__: form for kind, form in kinds.items()}

    @property
    def is_outdated(self) -> bool:
        """Whether a repair has changed its settings."""
        return self._checker.repairs != self._repairs

    def call_if_usual(
        self, counter: Counter, args: Args, kwargs: Kwargs, otherwise: Callable[..., Any]
    ) -> Any:
        """`call` in one frame, for a call like the last. For another, `UNUSUAL`, with nothing run.

        `otherwise(step, args, kwargs)` takes over if the signature turns out to be new.
        """
        checker, (count, jitted, is_keyed) = self._checker, self._usual
        if (
            count != len(args)
            or checker.watch is not None
            or checker.repairs != self._repairs
            or not self._is_top_level()
            or jax.config.jax_disable_jit  # type: ignore[attr-defined]
        ):
            return UNUSUAL
        thread, step = self._thread, counter.take()
        outer = gate.watcher, thread.call
        gate.watcher, thread.call = self, (args, kwargs)
        try:
            try:
                if is_keyed:
                    return jitted(key_of_step(step, self._placement), *args, **kwargs)
                return jitted(*args, **kwargs)
            except NewSignature as stop:
                _compat.forget_dispatches(jitted)
                self._met.difference_update(
                    stop.args
                )  # The call starts again, and is to stop again.
            gate.watcher = None
            return otherwise(step, args, kwargs)
        except BaseException as error:
            counter.give_back(step)
            gate.watcher = None
            self._name_any_device_conflict(error, args, kwargs)
            raise
        finally:
            gate.watcher, thread.call = outer

    def call(self, key: Any, args: Args, kwargs: Kwargs) -> Any:
        if self._has_met_nnx and self._needs_box(args, kwargs):
            raise NeedsBox
        if (watch := self._checker.watch) is not None:
            return self._call_watched(watch, key, args, kwargs)
        return self._call_gated(key, args, kwargs)

    def _call_watched(self, watch: Watch, key: Any, args: Args, kwargs: Kwargs) -> Any:
        leaves = jax.tree.leaves(list(self._forms.arguments.dynamic(args, kwargs).values()))
        is_due = watch.is_due(leaves)
        if is_due or watch.is_over:
            self._checker.watch = None
        if not is_due:
            returned = self._call_gated(key, args, kwargs)
            watch.note_results(returned)
            return returned
        trials = Trials(self._forms, args, kwargs, key, self._form, self._placement)
        return self._checker.judge_watched(watch, trials, lambda *a: self._dispatch(key, *a))

    def _call_gated(self, key: Any, args: Args, kwargs: Kwargs) -> Any:
        is_due = self._period is not None and self._count_call()
        outer = gate.watcher, self._thread.call
        try:
            if not is_due:
                gate.watcher, self._thread.call = self, (args, kwargs)
                try:
                    return self._dispatch(key, args, kwargs)
                except NewSignature:
                    # Once a signature has raised, JAX would always take the slow way for it.
                    _compat.forget_dispatches(self._forms.jitted(self._form, len(args)))
            gate.watcher = None
            try:
                return self._call_carefully(key, args, kwargs, is_due)
            except BaseException:  # A check that raised, or was cut short, is to be made again.
                _compat.forget_dispatches(self._forms.jitted(self._form, len(args)))
                self._met.clear()
                raise
        except ValueError as error:
            self._name_any_device_conflict(error, args, kwargs)
            raise
        finally:
            gate.watcher, self._thread.call = outer

    def _name_any_device_conflict(self, error: BaseException, args: Args, kwargs: Kwargs) -> None:
        """Let JAX raise it again without the key, so that it names the user's argument."""
        is_conflict = isinstance(error, ValueError) and "incompatible devices" in str(error)
        if is_conflict and self._form is Form.KEYED:
            self._forms.plain.lower(*args, **kwargs)

    def stops_tracing(self, mark: Mark, args: Args, kwargs: Kwargs) -> bool:
        form = self._marks.get(mark)
        if form is None:
            return False
        is_untagged = form is Form.BARE and self._forms.needs_tags(args, kwargs)
        return is_untagged or self._needs_box(args, kwargs)

    def stops_lowering(self, mark: Mark, jaxpr: Any) -> bool:
        form = self._marks.get(mark)
        if form is Form.KEYED:  # The key may belong on other devices now.
            return self._forms.placement(*self._thread.call) != self._placement
        return form is not None and may_round(jaxpr, self._forms.settings)

    def stops_running(self, mark: Mark, rewriting: Rewriting) -> bool:
        if not (mark in self._marks and self._checks and rewriting.rounds):
            return False
        is_new = rewriting not in self._met  # A function with effects comes here in each call.
        self._met.add(rewriting)
        return is_new and self._is_unchecked(*self._thread.call)

    def _is_unchecked(self, args: Args, kwargs: Kwargs) -> bool:
        return self._checks and not self._checker.has_checked(self._forms, args, kwargs)

    def _count_call(self) -> bool:
        self._calls_since_check += self._checker.has_begun
        return self._period is not None and self._calls_since_check >= self._period

    def _needs_box(self, args: Args, kwargs: Kwargs) -> bool:
        dynamic = self._forms.arguments.dynamic(args, kwargs)
        return self._may_box and frameworks.has_nnx_object(list(dynamic.values()))

    def _dispatch(self, key: Any, args: Args, kwargs: Kwargs) -> Any:
        jitted, is_keyed = self._forms.jitted(self._form, len(args)), self._form is Form.KEYED
        if self._period is None and not self._has_met_nnx:
            self._usual = len(args), jitted, is_keyed
        if is_keyed:
            return jitted(key_of(key, self._placement), *args, **kwargs)
        return jitted(*args, **kwargs)

    def _call_carefully(self, key: Any, args: Args, kwargs: Kwargs, is_due: bool) -> Any:
        if self._needs_box(args, kwargs):
            self._has_met_nnx, self._usual = True, _NO_CALL
            raise NeedsBox
        if self._form is not Form.KEYED:
            self._form = max(self._form, self._forms.form_for(args, kwargs))
        if self._form is Form.KEYED:
            self._place_key(args, kwargs)
        if is_due or self._is_unchecked(args, kwargs):
            trials = Trials(self._forms, args, kwargs, key, self._form, self._placement)
            if rewriting_of(trials.lowering).rounds:
                self._calls_since_check = 0
                returned = self._checker.checked_call(trials, lambda *a: self._dispatch(key, *a))
                if self._checker.watch is not None:
                    self._checker.watch.note_results(returned)
                return returned
        return self._dispatch(key, args, kwargs)

    def _place_key(self, args: Args, kwargs: Kwargs) -> None:
        wanted = self._forms.placement(args, kwargs)
        if wanted is not None and wanted != self._placement:
            try:
                with quietly():
                    self._forms.keyed(len(args)).lower(key_of(0, wanted), *args, **kwargs)
            except ValueError:  # If the devices conflict, let JAX name the user's arguments.
                wanted = None
        self._placement = wanted
