"""Lower a marked jit that is the whole program: JAX lowers it, and the passes run on its module."""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from jax.errors import JaxRuntimeError
from jaxlib.mlir import ir

from bf16lower import _compat
from bf16lower._lowering.entry import Entry
from bf16lower._lowering.fallback import warn_of_fallback
from bf16lower._lowering.fitting import Compiler, compiled_sizes, fitted
from bf16lower._lowering.listeners import collect, collecting_reports, publish
from bf16lower._lowering.marks import Mark
from bf16lower._lowering.missing_kernels import lower_with_missing_kernels
from bf16lower._lowering.nested import sparing_nested
from bf16lower._lowering.rewriting import Rewritten, budget_of, rewrite
from bf16lower._lowering.target import (
    compiler_options,
    limit_for,
    options_for_barriers,
    runs_here,
    target_for,
)
from bf16lower_passes.budgets import Budget
from bf16lower_passes.decisions import ONEDNN
from bf16lower_passes.report import Report
from bf16lower_passes.rewrites.onednn_trials import can_be_saved


class NewSignature(Exception):
    """Stops a call before it has run anything, so that the decorator can look at its arguments.

    It holds the `Rewriting`, if the call got as far as that.
    """


@dataclass(frozen=True, eq=False)
class Rewriting:
    """What the passes made of one of JAX's computations."""

    original: ir.Module
    report: Report  # With the decisions of the decorated functions inside it.
    rounds: bool
    has_nested: bool  # Then those have been rewritten in `original` too.
    for_saving: Callable[[], ir.Module]  # A module whose executable can be serialized.
    budget: Budget  # The one that the passes aimed for.


class Watcher(Protocol):
    """Tells, at three points of a call, whether to raise `NewSignature`."""

    def stops_tracing(self, mark: Mark, args: Sequence[Any], kwargs: dict[str, Any]) -> bool: ...
    def stops_lowering(self, mark: Mark, jaxpr: Any) -> bool: ...
    def stops_running(self, mark: Mark, rewriting: Rewriting) -> bool: ...


class _Gate(threading.local):
    """Holds a watcher while a decorated function is called. Only a miss of JAX's dispatch cache
    gets as far as asking it."""

    watcher: Watcher | None = None


gate = _Gate()
_rewritings: weakref.WeakKeyDictionary[Any, Rewriting] = weakref.WeakKeyDictionary()


def rewriting_of(lowered: Any) -> Rewriting:
    """For the `jax.stages.Lowered` of a marked jit."""
    return _rewritings[_compat.computation_of(lowered)]


def twin_for_saving(lowered: Any) -> Callable[[], Any] | None:
    """If `lowered` calls oneDNN: what makes one that this jaxlib can serialize, be it the same."""
    rewriting = _rewritings.get(_compat.computation_of(lowered))
    if not rewriting or all(each.code != ONEDNN for each in rewriting.report.decisions):
        return None
    make = rewriting.for_saving
    return lambda: lowered if can_be_saved() else _compat.with_module(lowered, make())


def lower_outermost(jax_function: Callable[..., Any], **params: Any) -> Any:
    mark = params.get("name")
    if not isinstance(mark, Mark):
        return jax_function(**params)
    if gate.watcher is not None and gate.watcher.stops_lowering(mark, params["jaxpr"]):
        raise NewSignature
    if len(params["lowering_platforms"] or ()) > 1:  # Each platform needs its own rewriting.
        nested = {"jaxpr": _compat.as_nested_call(params), "name": str(mark)}
        return jax_function(**params | nested)

    def lower(parameters: Any) -> Any:
        return jax_function(**params | {"lowering_parameters": parameters})

    with collecting_reports() as reports, sparing_nested(mark.settings.spares_nested):
        parameters = params["lowering_parameters"]
        computation = lower_with_missing_kernels(lower, params["jaxpr"], parameters)
        if computation not in _rewritings:  # JAX caches them.
            original = _compat.module_of(computation)
            rewritten, for_saving = _rewrite(
                computation, original, mark, parameters, params["jaxpr"]
            )
            report = Report.combined(reports) if reports else Report("", None, "", ())
            _rewritings[computation] = Rewriting(
                original, report, rewritten.rounds, len(reports) > 1, for_saving, rewritten.budget
            )
    rewriting = _rewritings[computation]
    if gate.watcher is not None and gate.watcher.stops_running(mark, rewriting):
        raise NewSignature(rewriting)
    if mark.settings.inspect is None:
        # A derivative has lost its arguments' names.
        is_whole = params["jaxpr"].jaxpr.debug_info.arg_names is not None
        publish(mark, rewriting.report, is_whole and not mark.settings.is_unedited)
    return computation


def _rewrite(
    computation: Any, original: ir.Module, mark: Mark, parameters: Any, jaxpr: Any
) -> tuple[Rewritten, Callable[[], ir.Module]]:
    """Returns what `computation` now holds, and the `for_saving` of its `Rewriting`."""
    (platform,), devices = _compat.platforms_of(computation), _compat.devices_named_by(computation)
    given = _compat.compiler_options_of(computation)
    with original.context, ir.Location.unknown():
        target = target_for(original, platform, devices)
        known: dict[str, Any] = {"better_names": mark.better_names(jaxpr)}
        known["runs_here"] = runs_here(original, platform, parameters)
        known["constants"] = _compat.hoisted_constants(jaxpr)

    def rewrite_for(budget: Budget, **further: Any) -> Rewritten:
        with original.context, ir.Location.unknown():
            return rewrite(Entry(original), mark.settings, target, budget, **known, **further)

    def install(rewritten: Rewritten) -> None:
        ours = compiler_options(target) if known["runs_here"] and rewritten.rounds else {}
        ours = ours if rewritten.module else {}
        if rewritten.is_squeezed and not _compat.is_for_export(parameters):
            ours |= options_for_barriers(platform)
        _compat.set_module(computation, rewritten.module or original)
        _compat.set_compiler_options(computation, ours | given)

    def measure(rewritten: Rewritten) -> tuple[int, int] | None:
        install(rewritten)
        return compiled_sizes(computation)

    def limit() -> int | None:
        with original.context:
            return limit_for(original, platform, devices, parameters, mark.settings.target)

    can_compile = _compat.has_devices(computation) and not _compat.is_for_export(parameters)
    # Where XLA drops a program's own barriers, it may take many times the estimate.
    trusted = 1 / 16 if options_for_barriers(platform) else 1 / 3
    compiler = Compiler(measure, trusted, margin=0.97) if can_compile else Compiler()
    rewritten = fitted(rewrite_for, budget_of(mark.settings), limit, compiler)
    install(rewritten)
    if mark.settings.inspect is None:
        collect(rewritten.report)
    if rewritten.module is not None:
        _compile_or_fall_back(computation, original, mark.settings.name, given)
    return rewritten, lambda: rewrite_for(rewritten.budget, is_saved=True).module or original


def _compile_or_fall_back(
    computation: Any, original: ir.Module, name: str, options: dict[str, Any]
) -> None:
    """If XLA refuses the passes' module and takes the original, the fault is ours."""
    own, jax_compile = weakref.proxy(computation), type(computation).compile

    def compile_either(*args: Any, **kwargs: Any) -> Any:
        try:
            return jax_compile(own, *args, **kwargs)
        except JaxRuntimeError as error:
            rewritten = _compat.module_of(own)
            _compat.set_module(own, original)
            _compat.set_compiler_options(own, options)
            try:
                executable = jax_compile(own, *args, **kwargs)
            except JaxRuntimeError:
                _compat.set_module(own, rewritten)
                raise error from None
            warn_of_fallback(name, error)
            return executable

    computation.compile = compile_either
