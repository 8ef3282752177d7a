"""Putting our wrappers around JAX's own functions and rules."""

import dataclasses
import functools
import gc
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax

from bf16lower._compat.jits import cached_calls_of, unwrap_jit
from bf16lower._compat.names import PRIVATE_NAMES, private, require


def require_private_names() -> None:
    require(PRIVATE_NAMES)
    jitted = jax.jit(abs)
    unwrap_jit(jitted)
    cached_calls_of(jitted)


def guard_constant_folding(declines: Callable[[Any, Any], bool]) -> None:
    """While tracing, leave a constant's cast unfolded if `declines(constant, new_dtype)`."""
    rules = private("interpreters.partial_eval").const_fold_rules
    fold = rules[jax.lax.convert_element_type_p]

    def guarded(consts: Any, params: Any, avals: Any) -> Any:
        return None if declines(consts[0], params["new_dtype"]) else fold(consts, params, avals)

    rules[jax.lax.convert_element_type_p] = guarded


def wrap_nested_lowering(wrapper: Callable[..., Any]) -> None:
    """Lower each jit inside another by `wrapper(jax_rule, ctx, *operands, **params)`."""
    rules, primitive = private("interpreters.mlir")._lowerings, private("pjit").jit_p
    entry = rules[primitive]
    rules[primitive] = dataclasses.replace(entry, rule=functools.partial(wrapper, entry.rule))


def wrap_outermost_lowering(wrapper: Callable[..., Any]) -> None:
    """Lower each outermost jit by `wrapper(jax_function, **params)`."""
    pjit = private("pjit")
    # From jax 0.12.2 on, lowering ahead of time goes straight to the later of these.
    is_split = hasattr(pjit, "_finalize_lojax")
    hooked = "_pjit_lower" if is_split else "_resolve_and_lower"
    if hooked not in inspect.unwrap(jax.stages.Traced.lower).__code__.co_names:
        raise AttributeError(f"JAX no longer lowers through {hooked}")
    original = getattr(pjit, hooked)
    # The later one is in a cache, which has no attribute for the function that it holds.
    held = gc.get_referents(original) if is_split else [original]
    (function,) = (each for each in held if getattr(each, "__name__", None) == hooked)
    stated = inspect.signature(function).parameters
    operator.itemgetter("jaxpr", "name", "lowering_platforms", "lowering_parameters")(stated)
    parameters = tuple(stated)

    def by_name(*arguments: Any, **params: Any) -> Any:
        names = parameters[: len(arguments)]

        def by_position(**given: Any) -> Any:
            return original(*[given.pop(name) for name in names], **given)

        return wrapper(by_position, **dict(zip(names, arguments, strict=True)), **params)

    _copy_cache_methods(original, by_name)
    setattr(pjit, hooked, by_name)


def as_nested_call(params: dict[str, Any]) -> Any:
    """A jaxpr whose one equation is the jit that `wrap_outermost_lowering` shows as `params`."""
    lowering_only = {"args", "lowering_platforms", "lowering_parameters", "pgle_profiler"}
    lowering_only |= {"all_args_info", "kept_var_idx", "inout_aliases", "mut"}
    own = {name: value for name, value in params.items() if name not in lowering_only}
    own.setdefault("keep_unused", True)
    bind = functools.partial(private("pjit").jit_p.bind, **own | {"compiler_options_kvs": ()})
    return jax.make_jaxpr(bind)(*params["jaxpr"].in_avals)


def wrap_making_of_jits(wrapper: Callable[..., Any]) -> None:
    """Make each `jax.jit`, however it was imported, by `wrapper(jax_function, fun, **options)`."""
    pjit = private("pjit")
    pjit.make_jit = functools.partial(wrapper, pjit.make_jit)


def wrap_pmaps(wrapper_for: Callable[[Any], Callable[[Any], Any] | None]) -> None:
    """As each `jax.pmap` is made, `wrapper_for(fun)` may give a wrapper for the jits that JAX makes
    for it later. That travels on the name of its axis."""
    pmap = private("pmap")
    prepare, make_jits = pmap._prepare_pmap, pmap._cached_shard_map

    class Axis(str):
        """Equals the plain name."""

        wrapper: Callable[[Any], Any]

    def prepare_wrapper(fun: Any, *args: Any) -> Any:
        axis, *others = prepare(fun, *args)
        if isinstance(axis, str) and (wrapper := wrapper_for(fun)):
            axis = Axis(axis)
            axis.wrapper = wrapper
        return axis, *others

    def make_wrapped_jits(*args: Any) -> Any:
        if not isinstance(axis := args[-1], Axis):
            return make_jits(*args)
        made = make_jits(*args[:-1], str(axis))
        names = ("jitted_f", "jitted_f_with_shardings")
        return made._replace(**{name: axis.wrapper(getattr(made, name)) for name in names})

    _copy_cache_methods(make_jits, make_wrapped_jits)
    pmap._prepare_pmap, pmap._cached_shard_map = prepare_wrapper, make_wrapped_jits


def wrap_eager_calls(primitive: Any, wrapper: Callable[..., Any]) -> None:
    """Outside any jit, run `primitive` by `wrapper(jitted, **params)` in place of JAX's `jitted`,
    unless that gives None."""
    jax_rule, jit_of = primitive.impl, private("dispatch").xla_primitive_callable

    def run(*args: Any, **params: Any) -> Any:
        function = wrapper(jit_of(primitive, **params), **params)
        return jax_rule(*args, **params) if function is None else function(*args)

    primitive.def_impl(run)


def wrap_eager_jits(wrapper: Callable[..., Any]) -> None:
    """Run each jit that an eager transform has made by `wrapper(jax_rule, *arrays, **params)`."""
    primitive = private("pjit").jit_p
    primitive.def_impl(functools.partial(wrapper, primitive.impl))


def wrap_running_of_jits(wrapper: Callable[..., Any]) -> None:
    """Run each call that JAX has not cached by `wrapper(jax_function, *arrays, **params)`. That
    gives the results and then the executable, which JAX caches unless it is None, and more."""
    pjit = private("pjit")
    pjit._pjit_call_impl_python = functools.partial(wrapper, pjit._pjit_call_impl_python)


def lower_equation(arrays: Sequence[Any], params: dict[str, Any]) -> Any:
    """The computation that JAX's rule runs for those."""
    pjit, parameters = private("pjit"), private("interpreters.mlir").LoweringParameters()
    usual = {"lowering_platforms": None, "lowering_parameters": parameters, "pgle_profiler": None}
    return pjit._resolve_and_lower([*map(pjit.convert_to_metaty, arrays)], **params, **usual)


def _copy_cache_methods(cached: Any, wrapper: Any) -> None:
    vars(wrapper).update({n: getattr(cached, n) for n in dir(cached) if n.startswith("cache_")})
