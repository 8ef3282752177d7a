"""Trace the user's function, and put its body into the primitive."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bf16lower._driver import compat, result_types
from bf16lower._driver.body import (
    Call,
    Operand,
    enclosing_policy,
    exact_constants,
    is_bf16,
    run_body,
    trace_flat,
)
from bf16lower._driver.primitive import bind
from bf16lower._jitting.frameworks import by_name
from bf16lower_passes.ir.locations import SETTLED_SCOPE

_ARGUMENT_OPTIONS = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")


@dataclasses.dataclass(frozen=True)
class _Traced:
    body: Any
    call: Call
    operands: list[Any]
    out_tree: Any


class Tracer:
    """Traces one function. Each signature is traced once, whatever the policy or the key."""

    def __init__(
        self, fun: Callable[..., Any], options: dict[str, Any], state: tuple[int, ...] | None
    ) -> None:
        self._fun = fun
        self._options = {name: options.get(name, ()) for name in _ARGUMENT_OPTIONS}
        self._jitted: Any = jax.jit(fun, **self._options)
        self._state = state

    def apply(self, call: Call, key: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_nested = enclosing_policy.value is not None
        if is_nested:
            call = call.replace(key="outer", id_prefix=f"{call.name}.")
        try:
            traced = self._trace(call, args, kwargs)
        except Exception as error:
            traced = self._trace_widened(call, args, kwargs, error)
        if call.policy.widen_results and call.policy.upcast:
            traced = _cast_results(traced, _ask(traced, result_types.widened_results), jnp.float32)
        if is_nested:
            with jax.named_scope(SETTLED_SCOPE):
                results = bind(traced.body, traced.call, traced.operands, None)
        else:
            axes = tuple(jax.sharding.get_abstract_mesh().manual_axes)
            call = traced.call.replace(manual_axes=axes)
            results = bind(traced.body, call, traced.operands, _with_position(key, axes))
        return traced.out_tree.unflatten(results)

    def clear_cache(self) -> None:
        self._jitted.clear_cache()

    def static_arguments(self, count: int) -> set[int | str]:
        numbers = {n + count if n < 0 else n for n in self._options["static_argnums"]}
        return numbers | set(self._options["static_argnames"])

    def _dynamic(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[int | str, Any]:
        static = self.static_arguments(len(args))
        return {name: value for name, value in by_name(args, kwargs).items() if name not in static}

    def _trace(self, call: Call, args: Sequence[Any], kwargs: dict[str, Any]) -> _Traced:
        with exact_constants():
            traced = self._jitted.trace(*args, **kwargs)
        body, captured = traced.jaxpr, compat.captured_tracers(traced)
        dynamic = self._dynamic(args, kwargs)
        holders = self._state_holders(dynamic)
        leaves = [(leaf, n in holders) for n, v in dynamic.items() for leaf in jax.tree.leaves(v)]
        info = body.jaxpr.debug_info
        paths = info.safe_arg_names(len(body.in_avals))[len(captured) :]
        infos = jax.tree.leaves(traced.args_info)
        described = [Operand()] * len(captured) + [
            Operand(path, argument.donated, is_state)
            for path, argument, (_, is_state) in zip(paths, infos, leaves, strict=True)
        ]
        operands = captured + [leaf for leaf, _ in leaves]
        out_paths = jax.tree.leaves_with_path(traced.out_tree.unflatten([0] * len(body.out_avals)))
        call = call.replace(
            detects_state=self._state is None,
            operands=tuple(described),
            result_paths=tuple(f"result{jax.tree_util.keystr(path)}" for path, _ in out_paths),
        )
        return _with_refs_as_operands(_Traced(body, call, operands, traced.out_tree))

    def _state_holders(self, dynamic: dict[int | str, Any]) -> set[int | str]:
        holders: set[int | str] = set()
        for number in self._state or ():
            names = list(inspect.signature(self._fun).parameters) if number not in dynamic else []
            holder = names[number] if number < len(names) else number
            if holder not in dynamic:
                raise ValueError(
                    f"state names argument {number}, but this call has no such traced argument; "
                    "give the numbers of arguments that are not static, counting from 0."
                )
            holders.add(holder)
        return holders

    def _trace_widened(
        self, call: Call, args: Sequence[Any], kwargs: dict[str, Any], error: Exception
    ) -> _Traced:
        """The last resort, for a function that JAX cannot trace in bf16."""
        dynamic = self._dynamic(args, kwargs)
        leaves = jax.tree.leaves(list(dynamic.values()))
        if not any(map(is_bf16, leaves)) or not call.policy.upcast:
            raise error
        wide = jax.tree.map(_widened, list(dynamic.values()))
        given = by_name(args, kwargs) | dict(zip(dynamic, wide, strict=True))
        try:
            traced = self._trace(
                call, [given[n] for n in range(len(args))], {name: given[name] for name in kwargs}
            )
        except Exception:
            raise error from None
        count = len(traced.operands) - len(leaves)
        operands = traced.operands[:count] + leaves
        body = trace_flat(
            lambda *values: run_body(traced.body, *values[:count], *map(_widened, values[count:])),
            *operands,
        )
        narrow = dataclasses.replace(traced, body=body, operands=operands)
        wide_results = {i for i, aval in enumerate(body.out_avals) if aval.dtype == jnp.float32}
        if any(jnp.issubdtype(x.dtype, jnp.floating) and not is_bf16(x) for x in leaves):
            all_narrow = _cast_results(narrow, wide_results, jnp.bfloat16)
            wide_results &= _ask(all_narrow, result_types.state_results)
        return _cast_results(narrow, wide_results, jnp.bfloat16)


def _widened(leaf: Any) -> Any:
    return leaf.astype(jnp.float32) if is_bf16(leaf) else leaf


def _with_position(key: Any, manual_axes: tuple[str, ...]) -> Any:
    if key is None or not manual_axes:
        return key
    position = [lax.axis_index(axis).astype(np.uint32) for axis in manual_axes]
    return jnp.stack([key[0], key[1], *position])


def _with_refs_as_operands(traced: _Traced) -> _Traced:
    """JAX finds a ref that a body closes over only if it is an operand."""
    consts = traced.body.consts
    refs = [const for const in consts if isinstance(const, jax.Ref)]
    if not refs:
        return traced

    def opened(*values: Any) -> Any:
        given = iter(values)
        inner = [next(given) if isinstance(const, jax.Ref) else const for const in consts]
        return jax.core.eval_jaxpr(traced.body.jaxpr, inner, *given)

    operands = refs + traced.operands
    described = tuple(Operand(f"ref{n}") for n in range(len(refs))) + traced.call.operands
    call = traced.call.replace(operands=described)
    return _Traced(trace_flat(opened, *operands), call, operands, traced.out_tree)


def _cast_results(traced: _Traced, chosen: set[int], dtype: Any) -> _Traced:
    def cast(*values: Any) -> list[Any]:
        results = run_body(traced.body, *values)
        return [x.astype(dtype) if index in chosen else x for index, x in enumerate(results)]

    return dataclasses.replace(traced, body=trace_flat(cast, *traced.operands))


def _ask(traced: _Traced, question: Callable[..., set[int]]) -> set[int]:
    """Lower the body just to learn something from the passes that decides its results' types."""
    answer: set[int] = set()
    call = traced.call.replace(inspect=lambda *shown: answer.update(question(*shown)))
    jax.jit(lambda *values: bind(traced.body, call, values, None)).trace(*traced.operands).lower()
    return answer
