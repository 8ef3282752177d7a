"""`precision_lower`, which stands in for `jax.jit`."""

import functools
import inspect
import numbers
import types
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

import jax

from bf16lower._driver import compat, frameworks
from bf16lower._driver.body import Call, enclosing_policy
from bf16lower._driver.jitting import Jits, resolve_jit_options, signature_of, with_rounding_key
from bf16lower._driver.lowering import collecting_reports
from bf16lower._driver.policies import get_policy
from bf16lower._driver.stages import Traced
from bf16lower._driver.tracing import Tracer
from bf16lower._numerics.casts import check_callable
from bf16lower._numerics.keys import Counter, is_step, key_words, step_words
from bf16lower_passes.policy import Policy, as_policy
from bf16lower_passes.report import Report
from bf16lower_passes.targets import Target, check_target

_UNSET: Any = object()


class LoweredFunction:
    """What `precision_lower` returns."""

    def __init__(
        self,
        fun: Callable[..., Any],
        policy: Policy | None,
        seed: int,
        state: tuple[int, ...] | None,
        target: Target | None,
        options: dict[str, Any],
        counter: Counter | None = None,
    ) -> None:
        functools.update_wrapper(self, fun, updated=())
        self.__signature__ = with_rounding_key(fun)  # Equinox checks calls against it.
        self._fun, self._options = resolve_jit_options(fun, options)
        self._policy, self._seed, self._state, self._target = policy, seed, state, target
        self._tracer = Tracer(self._fun, self._options, state)
        self._counter = counter or Counter()
        self._jits: dict[tuple[int, int], tuple[Policy, Jits]] = {}
        self._jits_by_value: dict[tuple[Policy, int], Jits] = {}
        self._has_warned = False

    @property
    def rounding_step(self) -> int:
        """The step whose noise the next call takes. Save it, and set it to resume."""
        return self._counter.step

    @rounding_step.setter
    def rounding_step(self, step: int) -> None:
        self._counter.set(step)

    def __call__(self, /, *args: Any, rounding_key: Any = None, **kwargs: Any) -> Any:
        is_tracing = compat.is_tracing()
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self._call_plain(args, kwargs)
        if is_tracing or frameworks.has_nnx_object(args):
            function, boxed = self._for_arguments(args, kwargs)
            if boxed.is_needed:
                results = function._call(is_tracing, rounding_key, boxed.args, boxed.kwargs)
                return boxed.finish(results)
        return self._call(is_tracing, rounding_key, args, kwargs)

    def trace(self, /, *args: Any, rounding_key: Any = None, **kwargs: Any) -> Traced:
        """As `jax.jit`'s. It needs no key, and does not advance the counter."""
        function, boxed = self._for_arguments(args, kwargs)
        jits = function._current_jits(len(args))
        keyless = jits.keyless.trace(*boxed.args, **boxed.kwargs)
        keyed = jits.keyed.trace(step_words(0), *boxed.args, **boxed.kwargs)
        key = keyed.jaxpr.jaxpr.invars[len(compat.captured_tracers(keyed))]
        is_read = any(value is key for eqn in keyed.jaxpr.eqns for value in eqn.invars)
        return Traced(keyless, self._counter, keyed if is_read else None)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        """As `jax.jit`'s. The module is the one that the passes have rewritten."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """As `jax.jit`'s."""
        return self.trace(*args, **kwargs).out_info

    def report(self, /, *args: Any, rounding_key: Any = None, **kwargs: Any) -> Report:
        """What the passes change for these arguments, what they decline, and why."""
        function, boxed = self._for_arguments(args, kwargs)
        return function._report(self._policy or get_policy(), boxed.args, boxed.kwargs)

    def clear_cache(self) -> None:
        """As `jax.jit`'s."""
        self._tracer.clear_cache()
        self._jits.clear()
        self._jits_by_value.clear()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<precision_lower of {self._name}>"

    def __reduce__(self) -> Any:
        """A function pickles and copies by name."""
        return self.__qualname__  # type: ignore[attr-defined]

    @property
    def _name(self) -> str:
        named = self._fun
        while isinstance(named, functools.partial):
            named = named.func
        return str(getattr(named, "__qualname__", type(named).__qualname__))

    def _call(self, is_tracing: bool, key: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        jits = self._current_jits(len(args))
        if is_tracing and enclosing_policy.value is not None:
            follows_outer = self._policy is None and enclosing_policy.value == get_policy()
            return (jits.plain if follows_outer else jits.keyless)(*args, **kwargs)
        if key is not None:
            return jits.keyed(key_words(key), *args, **kwargs)
        if is_tracing and compat.is_staging():  # The counter would be frozen into the trace.
            return jits.keyless(*args, **kwargs)
        return jits.keyed(self._counter.take(), *args, **kwargs)

    def _report(self, policy: Policy, args: Sequence[Any], kwargs: dict[str, Any]) -> Report:
        fresh = self._new_jits(policy, len(args))  # JAX would not lower the same jit again.
        with collecting_reports() as reports:
            fresh.keyed.lower(step_words(0), *args, **kwargs)
        if not reports:  # JAX drops a body that has neither results nor effects.
            return Report(self._name, policy, self._target or "any target", ())
        decisions = tuple(d for report in reversed(reports) for d in report.decisions)
        return Report(self._name, policy, reports[-1].target, decisions)

    def _call_plain(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"jit is disabled, so {self._name} runs as written, without precision_lower; "
                "leave jax.disable_jit to get the lowered function.",
                stacklevel=3,
            )
        return self._fun(*args, **kwargs)

    def _current_jits(self, count: int) -> Jits:
        policy = self._policy or get_policy()
        known = self._jits.get((id(policy), count))  # Hashing a policy takes microseconds.
        if known is None:
            jits = self._jits_by_value.setdefault((policy, count), self._new_jits(policy, count))
            known = (policy, jits)  # Holding the policy keeps its id taken.
            self._jits = {(id(policy), count): known}
        return known[1]

    def _new_jits(self, policy: Policy, count: int, **details: Any) -> Jits:
        call = Call(self._name, policy, self._target, self._seed, **details)
        return Jits(self._fun, functools.partial(self._tracer.apply, call), self._options, count)

    def _for_arguments(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple["LoweredFunction", frameworks.Boxed]:
        boxed = frameworks.Boxed(args, kwargs, self._tracer.static_arguments(len(args)))
        return (self._unboxing if boxed.is_needed else self), boxed

    @functools.cached_property
    def _unboxing(self) -> "LoweredFunction":
        settings = (self._policy, self._seed, self._state, self._target, self._options)
        return LoweredFunction(frameworks.pure(self._fun), *settings, self._counter)


@overload
def precision_lower(  # type: ignore[overload-overlap]
    fun: Policy | str | None = ..., /, **options: Any
) -> Callable[[Callable[..., Any]], LoweredFunction]: ...
@overload
def precision_lower(
    fun: Callable[..., Any], policy: Policy | str | None = None, **options: Any
) -> LoweredFunction: ...
def precision_lower(
    fun: Any = _UNSET,
    policy: Policy | str | None = None,
    *,
    seed: int = 0,
    state: int | Iterable[int] | None = None,
    target: Target | None = None,
    **jit_options: Any,
) -> Any:
    """Compile `fun` as `jax.jit` does, in bfloat16 where that is fast and safe.

    Args:
        fun: a function, jitted or not. Leave it out, or put the policy first, to get a decorator.
        policy: a `Policy` or its name. Without one, each call uses the policy in force.
        seed: of the noise for stochastic rounding.
        state: the numbers of the arguments that hold state, in place of detecting them.
        target: "cpu", "cpu-bf16", "gpu" or "tpu", in place of the detected one.
        **jit_options: those of `jax.jit`.
    """
    if isinstance(fun, Policy | str) and policy is None:
        fun, policy = _UNSET, fun
    chosen = None if policy is None else as_policy(policy)
    if target is not None:
        check_target(target)
    if not is_step(seed):
        raise ValueError(f"The seed cannot be {seed!r}; use a whole number from 0 up.")
    holders = _argument_numbers(state)

    def decorate(fun: Callable[..., Any]) -> LoweredFunction:
        check_callable("precision_lower", fun)
        _check_reserved_name(fun)
        return LoweredFunction(fun, chosen, int(seed), holders, target, jit_options)

    return decorate if fun is _UNSET else decorate(fun)


def _argument_numbers(state: Any) -> tuple[int, ...] | None:
    if state is None:
        return None
    given = tuple(state) if isinstance(state, Iterable) else (state,)
    if not all(isinstance(n, numbers.Integral) and is_step(n) for n in given):
        raise TypeError(f"state cannot be {state!r}; give argument numbers, as in state=(0, 1).")
    return tuple(map(int, given))


def _is_lowered(fun: Callable[..., Any]) -> bool:
    inner = inspect.unwrap(fun, stop=lambda each: isinstance(each, LoweredFunction))
    return isinstance(getattr(inner, "__func__", getattr(inner, "func", inner)), LoweredFunction)


def _check_reserved_name(fun: Callable[..., Any]) -> None:
    if "rounding_key" in signature_of(fun).parameters and not _is_lowered(fun):
        raise TypeError(
            "precision_lower keeps the argument rounding_key for itself and would not pass it on; "
            "give the function's parameter another name."
        )
