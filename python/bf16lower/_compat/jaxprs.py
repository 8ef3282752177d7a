"""Reading a traced function."""

from collections.abc import Sequence
from typing import Any

from bf16lower._compat.names import private


def captured_tracers(traced: Any) -> list[Any]:
    """What a `jax.stages.Traced` closes over. They are the first inputs of its jaxpr."""
    return list(traced._consts)


def argument_names(jaxpr: Any, count: int) -> list[str]:
    """Of the last `count` inputs of a closed jaxpr."""
    names = jaxpr.jaxpr.debug_info.safe_arg_names(len(jaxpr.in_avals))
    return list(names[len(names) - count :])


def is_derivative(jaxpr: Any) -> bool:
    return jaxpr.jaxpr.debug_info.arg_names is None


def function_name(jaxpr: Any) -> str:
    return str(jaxpr.jaxpr.debug_info.func_name)


def result_paths(jaxpr: Any) -> Sequence[str]:
    return jaxpr.jaxpr.debug_info.safe_result_paths(len(jaxpr.out_avals))  # type: ignore[no-any-return]


def written_refs(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    """The refs, among a closed jaxpr's constants and its `inputs`, that it writes to."""
    values = dict(zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=False))
    values |= zip(jaxpr.jaxpr.invars, inputs, strict=True)
    kind = private("state.types").WriteEffect
    written = {effect.input for effect in jaxpr.jaxpr.effects if isinstance(effect, kind)}
    return [value for variable, value in values.items() if variable in written]


def hoisted_constants(jaxpr: Any) -> tuple[Any, ...]:
    """The arrays that a closed jaxpr's module takes as leading arguments, if this JAX tells."""
    find = getattr(private("core"), "jaxpr_const_args", None)
    return tuple(array for array, _ in find(jaxpr.jaxpr)) if find else ()


def varying_axes(aval: Any) -> frozenset[str]:
    """The axes of an enclosing `shard_map` along which a value is known to differ."""
    return frozenset(getattr(getattr(aval, "mat", None), "varying", ()))
