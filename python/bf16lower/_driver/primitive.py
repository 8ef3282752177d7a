"""The JAX primitive that holds a decorated body until it is lowered.

Each transform of it wraps the transformed body in the primitive again, so the passes see
derivatives and batched code too.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from bf16lower._driver import compat
from bf16lower._driver.body import Call, Operand, is_bf16, may_round, run_body, trace_flat
from bf16lower._driver.lowering import lower
from bf16lower_kernels.rounding import fold_in

lowered_p = Primitive("precision_lower")
lowered_p.multiple_results = True


def bind(body: Any, call: Call, operands: Sequence[Any], key: Any) -> list[Any]:
    """Apply `body` to `operands`, through the passes. `key` is None where there is none."""
    body, used = compat.prune(body)
    given = _chosen(call.operands or (Operand(),) * len(operands), used)
    described = [
        dataclasses.replace(operand, is_scalar=aval.shape == ())
        for operand, aval in zip(given, body.in_avals, strict=True)
    ]
    call = call.replace(operands=tuple(described))
    keys = [key] if key is not None and may_round(body, call) else []
    if call.key != "outer":
        call = call.replace(key="given" if keys else "missing")
    return list(lowered_p.bind(*_chosen(operands, used), *keys, body=body, call=call))


def _chosen(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def _merged(flags: Sequence[bool], chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    sources = (iter(others), iter(chosen))
    return [next(sources[flag]) for flag in flags]


def _negated(flags: Sequence[bool]) -> list[bool]:
    return [not flag for flag in flags]


def _split_key(values: Sequence[Any], call: Call) -> tuple[list[Any], Any]:
    return (list(values[:-1]), values[-1]) if call.key == "given" else (list(values), None)


def _bind_derivative(
    fun: Callable[..., Sequence[Any]], call: Call, prefix: str, operands: Sequence[Any], key: Any
) -> list[Any]:
    body = trace_flat(fun, *operands)
    call = call.replace(
        name=f"{prefix}{call.name}",
        id_prefix=f"{prefix}{call.id_prefix}",
        detects_state=False,
        operands=(),
        result_paths=(),
    )
    return bind(body, call, operands, key)


@lowered_p.def_effectful_abstract_eval
def _abstract_eval(*_: Any, body: Any, call: Call) -> Any:
    return body.out_avals, compat.effects_of(body)


@lowered_p.def_impl
def _evaluate(*values: Any, body: Any, call: Call) -> Any:
    flags = ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")
    if any(getattr(jax.config, flag) for flag in flags):
        # Op by op, to find the culprit. `run_body` would turn the checks off.
        return jax.core.eval_jaxpr(body.jaxpr, body.consts, *_split_key(values, call)[0])
    return jax.jit(functools.partial(lowered_p.bind, body=body, call=call))(*values)


def _jvp(values: Sequence[Any], tangents: Sequence[Any], *, body: Any, call: Call) -> Any:
    """Two primitives, the second of them linear, so that `grad` can transpose that one alone."""
    primals, key = _split_key(values, call)
    tangents = _split_key(tangents, call)[0]
    varied = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    inexact = [jnp.issubdtype(aval.dtype, jnp.inexact) for aval in body.out_avals]
    learned: dict[str, Any] = {}

    def forward(*inputs: Any) -> list[Any]:
        def differentiable(*moving: Any) -> tuple[list[Any], list[Any]]:
            results = run_body(body, *_merged(varied, moving, _chosen(inputs, _negated(varied))))
            return _chosen(results, inexact), _chosen(results, _negated(inexact))

        results, linear, rest = jax.linearize(
            differentiable, *_chosen(inputs, varied), has_aux=True
        )
        residuals, learned["tree"] = jax.tree.flatten(linear)
        # An input that is also a residual is not worth a copy.
        places = {id(value): index for index, value in enumerate(inputs)}
        learned["inputs"] = [places.get(id(residual)) for residual in residuals]
        computed = [residual for residual in residuals if id(residual) not in places]
        return _merged(inexact, results, rest) + computed

    outputs = _bind_derivative(forward, call, "", primals, key)
    results, computed = outputs[: len(inexact)], iter(outputs[len(inexact) :])
    residuals = [next(computed) if at is None else primals[at] for at in learned["inputs"]]

    def linear(*inputs: Any) -> Any:
        return learned["tree"].unflatten(inputs[: len(residuals)])(*inputs[len(residuals) :])

    moved = _bind_derivative(linear, call, "jvp.", residuals + _chosen(tangents, varied), key)
    still = [ad.Zero(a.to_tangent_aval()) for a in _chosen(body.out_avals, _negated(inexact))]
    return results, _merged(inexact, moved, still)


def _transpose(cotangents: Sequence[Any], *values: Any, body: Any, call: Call) -> list[Any]:
    operands, key = _split_key(values, call)
    is_linear = [ad.is_undefined_primal(operand) for operand in operands]
    is_live = [not isinstance(cotangent, ad.Zero) for cotangent in cotangents]
    residuals = _chosen(operands, _negated(is_linear))

    def transposed(*inputs: Any) -> Any:
        def linear(*moving: Any) -> list[Any]:
            results = run_body(body, *_merged(is_linear, moving, inputs[: len(residuals)]))
            return _chosen(results, is_live)

        like = [ad.instantiate_zeros(ad.Zero(a)) for a in _chosen(body.in_avals, is_linear)]
        return jax.linear_transpose(linear, *like)(list(inputs[len(residuals) :]))

    inputs = residuals + _chosen(cotangents, is_live)
    results = _bind_derivative(transposed, call, "transpose.", inputs, key)
    return _merged(is_linear, results, [None] * len(residuals)) + [None] * (key is not None)


def _batch(axis: Any, values: Sequence[Any], dims: Sequence[Any], *, body: Any, call: Call) -> Any:
    operands, key = _split_key(values, call)
    dims, key_dim = _split_key(dims, call)
    batched = [dim is not None for dim in dims]
    if key_dim is not None:
        key = _one_key(jnp.moveaxis(key, key_dim, 0))
        if not any(_chosen(batched, list(map(is_bf16, body.in_avals)))):
            # Only the noise tells the lanes apart, so each needs a copy of what is rounded.
            batched = [not isinstance(aval, jax.ref.AbstractRef) for aval in body.in_avals]
    operands = [
        compat.lane_axis_first(operand, dim, axis) if is_batched else operand
        for operand, dim, is_batched in zip(operands, dims, batched, strict=True)
    ]
    body, gained = compat.batch_jaxpr(body, axis, batched)
    keys = [] if key is None else [key]
    results = lowered_p.bind(*operands, *keys, body=body, call=call.replace(lanes=call.lanes + 1))
    return results, [0 if has_lanes else None for has_lanes in gained]


def _one_key(keys: jax.Array) -> jax.Array:
    """One key for all lanes. Each lane has its own elements, and so its own noise."""
    lanes = jnp.arange(keys.shape[0], dtype=np.uint32)
    words = jnp.stack(fold_in(keys[:, 0], keys[:, 1], lanes)).sum(axis=1, dtype=np.uint32)
    return jnp.concatenate([words, keys[0, 2:]])


def _without_refs(pure: Any, *values: Any, body: Any, call: Call) -> Any:
    """A ref's last value is a further result, which is evidently the same thing as the ref."""
    operands = tuple(
        dataclasses.replace(operand, is_donated=True)
        if isinstance(aval, jax.ref.AbstractRef)
        else operand
        for operand, aval in zip(call.operands, body.in_avals, strict=True)
    )
    return lowered_p.bind(*values, body=pure, call=call.replace(operands=operands))


ad.primitive_jvps[lowered_p] = _jvp
ad.primitive_transposes[lowered_p] = _transpose
batching.fancy_primitive_batchers[lowered_p] = _batch
compat.register_ref_discharge(lowered_p, _without_refs)
mlir.register_lowering(lowered_p, lower, cacheable=False)
