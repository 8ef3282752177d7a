"""Fused attention: a vendor's kernel or ours, between a program's own arrays.

A kernel takes queries, keys and values of [batch, length, heads, size], a scale and a window. Keys
and values may have fewer heads, each of which then serves a group of neighbouring query heads. It
may also take one of `lengths`, `segments`, `mask` and `bias`: see `plain.attend`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bf16lower_kernels.attention import cudnn, pallas
from bf16lower_kernels.attention.call import FusedCall, arrange, restore
from bf16lower_kernels.attention.masking import Masked, masked

KERNELS: dict[str, Callable[..., jax.Array]] = {"cudnn": cudnn.attend, "pallas": pallas.attend}
# Each says what is known to go wrong with a call, on a device, if anything is.
FAULTS = {"cudnn": cudnn.known_fault}


def forward(*arrays: jax.Array, call: FusedCall) -> list[jax.Array]:
    """From the queries, keys, values and `call.sides`: the output, with the axes of the queries."""
    ready = prepare(arrays, call)
    out = ready.output(kernel_of(ready, call)(*ready.operands))
    return [restore(out, call.orders[0], arrays[0].shape)]


def forward_and_save(*arrays: jax.Array, call: FusedCall) -> list[jax.Array]:
    """The output, and then the arrays that `backward` needs."""
    ready = prepare(arrays, call)
    raw, pull_back = jax.vjp(kernel_of(ready, call), *ready.operands)
    out = ready.output(raw)
    # The two outputs differ only in rows whose cotangent the kernel does not get.
    saved = [out if x is raw else x for x in jax.tree.leaves(pull_back) if _is_saved(x, ready)]
    return [restore(out, call.orders[0], arrays[0].shape), *saved]


def backward(*arrays: jax.Array, call: FusedCall) -> list[jax.Array]:
    """From `forward`'s arguments, the cotangent and what was saved: the gradients of the queries,
    the keys and the values, and then those that `Masked.gradients` adds."""
    count = 3 + len(call.sides)
    given, (cotangent, *saved) = arrays[:count], arrays[count:]
    cotangent = arrange(cotangent, call.orders[0])
    ready = prepare(given, call)
    # This forward pass only lends its structure, and is never run.
    leaves, structure = jax.tree.flatten(jax.vjp(kernel_of(ready, call), *ready.operands)[1])
    held = iter(saved)
    pull_back = structure.unflatten([next(held) if _is_saved(x, ready) else x for x in leaves])
    if call.has_bias_gradient and not _gives_last_gradient(pull_back, cotangent):
        raise NotImplementedError("it gives no gradient for a bias of this shape")
    found = ready.gradients(cotangent, pull_back(ready.cotangent(cotangent)))
    qkv = zip(found, call.orders, given, strict=False)
    return [*(restore(x, order, like.shape) for x, order, like in qkv), *found[3:]]


def prepare(arrays: Sequence[jax.Array], call: FusedCall) -> Masked:
    q, k, v = map(arrange, arrays, call.orders)
    return masked(q, k, v, arrays[3:], call)


def kernel_of(ready: Masked, call: FusedCall) -> Callable[..., jax.Array]:
    """As a function of `ready.operands`."""
    attend = functools.partial(_kernel(call), scale=call.scale, window=call.window)
    return lambda q, k, v, *bias: attend(q, k, v, **ready.options | dict(zip(["bias"], bias)))  # noqa: B905


def _kernel(call: FusedCall) -> Callable[..., jax.Array]:
    if call.instructions is None:
        return KERNELS[call.kernel]
    from bf16lower_kernels.native.attention import attend

    options = {"instructions": call.instructions, "has_bias_gradient": call.has_bias_gradient}
    return functools.partial(attend, **options)  # type: ignore[arg-type]


def _is_saved(leaf: Any, ready: Masked) -> bool:
    """The others are made again, or stand for unused operands, as empty arrays do."""
    return jnp.ndim(leaf) >= 3 and all(leaf is not operand for operand in ready.operands)


def _gives_last_gradient(pull_back: Callable[..., Any], cotangent: jax.Array) -> bool:
    """Where cuDNN cannot give one, some versions of JAX return zeros."""
    jaxpr = jax.make_jaxpr(lambda x: pull_back(x)[-1])(cotangent).jaxpr
    reached = set(map(id, jaxpr.invars[-1:]))
    for equation in jaxpr.eqns:
        if not reached.isdisjoint(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
    return id(jaxpr.outvars[0]) in reached
