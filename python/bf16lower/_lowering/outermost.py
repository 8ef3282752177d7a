"""Lower a marked jit that is the whole program: JAX lowers it, and the passes run on its module."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax.errors import JaxRuntimeError
from jaxlib.mlir import ir

from bf16lower import _compat
from bf16lower._lowering.entry import Entry
from bf16lower._lowering.fallback import warn_of_fallback
from bf16lower._lowering.listeners import collect, collecting_reports
from bf16lower._lowering.marks import Mark
from bf16lower._lowering.missing_kernels import lower_with_missing_kernels
from bf16lower._lowering.rewriting import rewrite
from bf16lower_passes.report import Report


class NewSignature(Exception):
    """Stops a call before it has run anything, so that the decorator can look at its arguments."""


class _Gate(threading.local):
    """Set while a decorated function is called. `stops` tells whether to raise `NewSignature`.

    Only a miss of JAX's dispatch cache gets to ask, so a hit costs nothing.
    """

    stops: Callable[[Mark, Any], bool] | None = None


gate = _Gate()


@dataclass(frozen=True)
class Rewriting:
    """What the passes made of one of JAX's computations."""

    original: ir.Module
    reports: tuple[Report, ...]  # The outermost function's last.


_rewritings: weakref.WeakKeyDictionary[Any, Rewriting] = weakref.WeakKeyDictionary()


def lower_outermost(jax_function: Callable[..., Any], *arguments: Any, **params: Any) -> Any:
    mark = params.get("name")
    if not isinstance(mark, Mark):
        return jax_function(*arguments, **params)
    if gate.stops is not None and gate.stops(mark, params["jaxpr"]):
        raise NewSignature
    if len(params["lowering_platforms"] or ()) > 1:  # Each platform needs its own rewriting.
        nested = {"jaxpr": _compat.as_nested_call(params), "name": str(mark)}
        return jax_function(*arguments, **params | nested)

    def lower(parameters: Any) -> Any:
        return jax_function(*arguments, **params | {"lowering_parameters": parameters})

    with collecting_reports() as reports:
        parameters = params["lowering_parameters"]
        computation = lower_with_missing_kernels(lower, params["jaxpr"], parameters)
        if computation not in _rewritings:  # JAX caches them.
            original = _compat.module_of(computation)
            _rewrite(computation, original, mark)
            _rewritings[computation] = Rewriting(original, tuple(reports))
    collect(_rewritings[computation].reports)
    return computation


def _rewrite(computation: Any, original: ir.Module, mark: Mark) -> None:
    (platform,) = _compat.platforms_of(computation)
    with original.context, ir.Location.unknown():
        module, _ = rewrite(Entry(original), mark.settings, platform)
    if module is not None:
        _compat.set_module(computation, module)
        _compile_or_fall_back(computation, original, mark.settings.name)


def _compile_or_fall_back(computation: Any, original: ir.Module, name: str) -> None:
    """If XLA refuses the passes' module and takes the original, the fault is ours."""
    own, jax_compile = weakref.proxy(computation), type(computation).compile

    def compile_either(*args: Any, **kwargs: Any) -> Any:
        try:
            return jax_compile(own, *args, **kwargs)
        except JaxRuntimeError as error:
            rewritten = _compat.module_of(own)
            _compat.set_module(own, original)
            try:
                executable = jax_compile(own, *args, **kwargs)
            except JaxRuntimeError:
                _compat.set_module(own, rewritten)
                raise error from None
            warn_of_fallback(name, error)
            return executable

    computation.compile = compile_either
