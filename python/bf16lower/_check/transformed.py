"""Check a call under an eager `vmap` or `grad`, which runs a transformed jit on real arrays."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, Self

import jax
from jax.extend.source_info_util import current_name_stack

from bf16lower import _compat
from bf16lower._check.calls import ReplayableCall
from bf16lower._check.checker import Checker
from bf16lower._jitting.forms import places_of
from bf16lower._lowering import hooks
from bf16lower._lowering.marks import MarkedName, Settings
from bf16lower._lowering.outermost import record_for
from bf16lower._lowering.records import Record, quietly
from bf16lower_passes.check.result_kinds import ResultKind

# The caller may be testing it for infinities, to find a float16 loss scale.
_GRADIENT = ResultKind("direction", is_linear=True, handles_overflow=True)


@dataclasses.dataclass
class _Program:
    """What is known of one transformed jaxpr of one function."""

    is_backward: bool
    checker: Checker = dataclasses.field(default_factory=Checker)
    marks: dict[Settings, MarkedName] = dataclasses.field(default_factory=dict)
    records: dict[Hashable, Record] = dataclasses.field(default_factory=dict)  # By mark and places.


_programs: weakref.WeakKeyDictionary[Any, dict[MarkedName, _Program]] = weakref.WeakKeyDictionary()


@functools.cache
def install() -> None:
    _compat.wrap_eager_jits(_run)


def _run(jax_rule: Callable[..., Any], *leaves: Any, **params: Any) -> Any:
    mark = params["name"]
    if not isinstance(mark, MarkedName) or not _may_check(mark.settings):
        return jax_rule(*leaves, **params)
    programs = _programs.setdefault(params["jaxpr"], {})
    if mark not in programs:
        programs[mark] = _Program(
            "transpose(" in str(current_name_stack()), marks={mark.settings: mark}
        )
    checker = programs[mark].checker
    try:
        call = TransformedCall(jax_rule, programs[mark], leaves, params).under(**checker.repairs)
    except Exception:  # If it is the program's, JAX will raise it again.
        return jax_rule(*leaves, **params)
    checker.count(call)
    if checker.is_due(call):
        with call.record.lock:
            if call.record.is_replaced:  # Another thread has repaired it.
                return call.under(**checker.repairs).make()
            if checker.is_due(call):
                return checker.checked_call(call)
    return call.make()


def _may_check(settings: Settings) -> bool:
    is_inside = settings.is_nested or hooks.enclosing_policy.value is not None
    is_wanted = settings.policy.check != "off" and settings.inspect is None and not is_inside
    return is_wanted and not hooks.fault_under_transforms()


class TransformedCall(ReplayableCall):
    """`params` are those of JAX's equation for a marked jit."""

    def __init__(
        self,
        rule: Callable[..., Any],
        program: _Program,
        leaves: Sequence[Any],
        params: dict[str, Any],
    ) -> None:
        self._rule, self._known, self._params, self.leaves = rule, program, params, list(leaves)
        self.is_differentiated = _compat.is_derivative(self.jaxpr) and not program.is_backward
        key = params["name"], places_of(leaves)
        if key not in program.records:
            program.records[key] = record_for(self.computation, params["name"])
        self.record = program.records[key]

    @property
    def jaxpr(self) -> Any:
        return self._params["jaxpr"]

    @cached_property
    def computation(self) -> Any:
        with quietly():
            return _compat.lower_equation(self.leaves, self._params)

    @property
    def donated(self) -> list[jax.Array]:
        pairs = zip(self.leaves, self._params["donated_invars"], strict=True)
        return [leaf for leaf, is_donated in pairs if is_donated and isinstance(leaf, jax.Array)]

    @property
    def static_part(self) -> Hashable:
        return ()

    def result_names(self) -> list[tuple[str, Hashable]]:
        if self._known.is_backward:
            count = len(self.jaxpr.out_avals)
            return [("gradient" if count == 1 else f"gradient {n}", None) for n in range(count)]
        # What it saves for a backward pass comes after its own results, and is judged there.
        own = next(iter(self._known.marks.values())).result_count
        count = min(own, len(self.jaxpr.out_avals))
        return [("result" if count == 1 else f"result {n}", None) for n in range(count)]

    def kinds(self) -> list[ResultKind]:
        kinds = super().kinds()
        return [_GRADIENT] * len(kinds) if self._known.is_backward else kinds

    def make(self) -> Any:
        return self._rule(*self.leaves, **self._params)

    def under(self, **changes: Any) -> Self:
        if not changes:
            return self
        settings, own = self.settings.replace(**changes), self._params["name"]
        mark = self._known.marks.setdefault(settings, MarkedName(str(own), settings))
        mark.warned = own.warned
        return type(self)(self._rule, self._known, self.leaves, self._params | {"name": mark})

    def with_leaves(self, replace: Callable[[Any], Any]) -> Self:
        return type(self)(self._rule, self._known, list(map(replace, self.leaves)), self._params)
