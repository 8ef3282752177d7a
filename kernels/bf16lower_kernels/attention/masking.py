"""Turn a program's masks into a kernel's, and give a query that sees no key what it had.

A kernel's results for such a *fully masked* row differ from vendor to vendor, so none is ever used.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from bf16lower_kernels.attention.call import FusedCall, Side, arrange, restore
from bf16lower_kernels.attention.plain import visible

ABSORBING = -(2.0**27)  # In f32, a score that is added to this or less is lost.
NEAR = 4000.0  # Offsets that differ by more than this hide one another.
# A query that is so much smaller has scores of nothing, and can still be read. A copy takes memory.
_SHRUNK = 2.0**-60
_LOWEST_BIAS = -(2.0**40)  # cuDNN subtracts lower numbers wrongly.


@dataclass(frozen=True)
class Masked:
    """A kernel's arguments. Each flag is of [batch or 1, queries, heads or 1, 1].

    Attributes:
        options: those that are not differentiated.
        is_replaced: the kernel's output is not used. It becomes the values' mean if `averages`.
        is_unscored: its query is zero, or is shrunk if it `is_absorbed`.
        is_absorbed: see `FullyMaskedRow`.
        places: where each key has been moved to, so that the padding comes last.
    """

    call: FusedCall
    q: jax.Array
    k: jax.Array
    v: jax.Array
    options: dict[str, Any] = field(default_factory=dict)
    bias: jax.Array | None = None
    gate: jax.Array | None = None
    offsets_shape: tuple[int, ...] = ()
    is_replaced: jax.Array | None = None
    averages: bool = False
    is_unscored: jax.Array | None = None
    is_absorbed: jax.Array | None = None
    places: jax.Array | None = None
    is_padding: jax.Array | None = None  # For the keys as they are moved, and in place of queries.

    @property
    def operands(self) -> list[jax.Array]:
        return [self.q, self.k, self.v, *([] if self.bias is None else [self.bias])]

    def output(self, raw: jax.Array) -> jax.Array:
        if self.is_replaced is None or not self.averages:
            return _without(self.is_replaced, raw)
        mean = jnp.mean(self.v, 1, keepdims=True, dtype=jnp.float32).astype(raw.dtype)
        return jnp.where(self.is_replaced, jnp.repeat(mean, self._group, 2), raw)

    def cotangent(self, given: jax.Array) -> jax.Array:
        return _without(self.is_replaced, given)

    def gradients(self, cotangent: jax.Array, kernels: Sequence[jax.Array]) -> list[jax.Array]:
        """After the first three may come that of the offsets, and that of what the gate lets by."""
        dq = _without(self.is_unscored, kernels[0])
        dk, dv = (_without(self.is_padding, x) for x in kernels[1:3])
        if self.averages:
            masked = self._grouped(jnp.where(self.is_replaced, cotangent, 0))  # type: ignore[arg-type]
            total = masked.sum((1, 3), dtype=jnp.float32)[:, None] / dv.shape[1]
            dv = (dv + total).astype(dv.dtype)
        if self.is_absorbed is not None:
            # Or XLA would make these beside the kernel's own arrays, which are the peak.
            kept = cotangent if self.averages else self.cotangent(cotangent)
            cotangent, dq = jax.lax.optimization_barrier((kept, dq))
            to_q, to_k = self._through_equal_weights(jnp.where(self.is_absorbed, cotangent, 0))
            dq, dk = (dq + to_q).astype(dq.dtype), (dk + to_k).astype(dk.dtype)
        if self.places is not None:
            dk, dv = _rows(dk, self.places), _rows(dv, self.places)
        if not self.call.has_bias_gradient:
            return [dq, dk, dv]
        both = kernels[3], kernels[3] if self.gate is None else jnp.where(self.gate, kernels[3], 0)
        return [dq, dk, dv, *(restore(x, self.call.score_order, self.offsets_shape) for x in both)]

    @property
    def _group(self) -> int:
        return self.q.shape[2] // self.k.shape[2]

    def _grouped(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], -1, self._group, x.shape[3])

    def _through_equal_weights(self, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
        """With equal weights, attention is linear in its scores, and needs no array of them."""
        q, k, v, pulled = self._grouped(self.q), self.k, self.v, self._grouped(cotangent)
        product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
        # Taking the mean out of the values themselves would copy them.
        mean, scale = jnp.mean(v, 1, dtype=jnp.float32), self.call.scale / v.shape[1]
        of_keys = product("bkhe,bkhd->bhed", v, k)
        of_keys -= mean[..., None] * k.sum(1, dtype=jnp.float32)[:, :, None]
        growth = 1 if self.is_unscored is None else 1 / _SHRUNK
        of_queries = (growth * scale * product("bqhge,bqhgd->bhed", pulled, q)).astype(v.dtype)
        to_q = jnp.einsum("bqhge,bhed->bqhgd", pulled, (scale * of_keys).astype(v.dtype))
        shift = (mean[..., None] * of_queries).sum(2)[:, None]
        return to_q.reshape(self.q.shape), jnp.einsum("bkhe,bhed->bkhd", v, of_queries) - shift


def masked(
    q: jax.Array, k: jax.Array, v: jax.Array, sides: Sequence[jax.Array], call: FusedCall
) -> Masked:
    plain = Masked(call, q, k, v)
    named = list(zip(call.sides, sides, strict=True))
    if call.form in ("lengths", "segments"):
        return _with_segments(plain, [(name, _arranged(x, call)) for name, x in named])
    return _with_offsets(plain, dict(named)) if call.form else plain


def _with_segments(plain: Masked, sides: list[tuple[Side, jax.Array]]) -> Masked:
    call, (batch, queries), keys = plain.call, plain.q.shape[:2], plain.k.shape[1]
    asks, answers = jnp.ones((batch, queries), bool), jnp.ones((batch, keys), bool)
    ids = {"query ids": jnp.zeros_like(asks), "key ids": jnp.zeros_like(answers)}
    for name, array in sides:
        row = array.reshape(array.shape[0], -1)
        if name in ids:
            ids[name] = row
        elif array.shape[2] > 1:
            asks &= row == (name == "open")
        else:
            answers &= row == (name == "open")

    plain = dataclasses.replace(plain, averages=call.fully_masked_row != "zeros")
    if call.form == "lengths":
        has_masked_rows = any(array.shape[2] > 1 for _, array in sides)
        return _with_lengths(plain, asks if has_masked_rows else None, answers)

    def renamed(own: jax.Array, is_open: jax.Array, otherwise: int) -> jax.Array:
        """A segment takes the place of its first key as its id, which leaves the negatives free."""
        is_same = (own[:, :, None] == ids["key ids"][:, None]) & answers[:, None]
        first = jnp.where(is_same, jnp.arange(keys, dtype=jnp.int32), keys).min(-1)
        return jnp.where(is_open, first, otherwise)

    segments = renamed(ids["query ids"], asks, -1), renamed(ids["key ids"], answers, -2)
    is_masked = _by_row(~visible(queries, keys, call.window, segments).any(-1, keepdims=True))
    return _replacing(is_masked, plain, options={"segments": segments})


def _with_lengths(plain: Masked, asks: jax.Array | None, answers: jax.Array) -> Masked:
    """With no window, the order of the keys does not matter. So any padding can be on the right."""
    order, count = jnp.argsort(~answers, stable=True), answers.sum(1, dtype=jnp.int32)
    is_masked = (count == 0)[:, None, None, None]
    lengths = jnp.where(count == 0, order.shape[1], count)
    is_padding = jnp.arange(order.shape[1], dtype=jnp.int32) >= lengths[:, None]
    moved = dataclasses.replace(
        plain,
        k=_rows(plain.k, order),
        v=_rows(plain.v, order),
        options={"lengths": lengths},
        places=jnp.argsort(order),
        is_padding=is_padding[..., None, None],
    )
    if asks is None and plain.averages:  # The kernel can average, which saves a copy.
        return _unscoring(is_masked, is_masked, dataclasses.replace(moved, averages=False))
    return _replacing(is_masked if asks is None else is_masked | ~asks[..., None, None], moved)


def _unscoring(is_masked: jax.Array, is_absorbed: jax.Array, plain: Masked) -> Masked:
    q = _without(is_masked, plain.q)
    if plain.call.fully_masked_row != "absorbed_by_bias":
        return dataclasses.replace(plain, q=q, is_unscored=is_masked)
    q = jnp.where(is_absorbed, plain.q * _SHRUNK, q)
    return dataclasses.replace(plain, q=q, is_unscored=is_masked, is_absorbed=is_absorbed)


def _replacing(is_masked: jax.Array, plain: Masked, **fields: Any) -> Masked:
    is_absorbed = is_masked if plain.call.fully_masked_row == "absorbed_by_bias" else None
    return dataclasses.replace(plain, is_replaced=is_masked, is_absorbed=is_absorbed, **fields)


def _rows(x: jax.Array, order: jax.Array) -> jax.Array:
    return jax.vmap(lambda rows, at: rows.at[at].get(mode="promise_in_bounds"))(
        x, order.astype(jnp.uint32)
    )


def _with_offsets(plain: Masked, sides: dict[Side, jax.Array]) -> Masked:
    """Only a row's offsets from its highest matter, and those are never all far below zero."""
    call, given = plain.call, sides["offsets"]
    offsets = _arranged(given, call).astype(jnp.float32)
    gate = _arranged(jnp.broadcast_to(sides["gate"], given.shape), call) if len(sides) > 1 else None
    level = offsets.max(-1, keepdims=True)
    is_empty = level == -jnp.inf
    scored = offsets if gate is None else jnp.where(gate, offsets, -jnp.inf)
    is_masked = (level < ABSORBING) | (scored.max(-1, keepdims=True) < level - NEAR)
    is_absorbed = is_masked & ~is_empty & (scored.min(-1, keepdims=True) >= level - NEAR)
    bias = jnp.where(is_empty, 0, jnp.maximum(offsets - level, _LOWEST_BIAS))
    given_to_kernel = dataclasses.replace(
        plain,
        options={"mask": offsets >= level - NEAR} if call.form == "mask" else {},
        bias=bias.astype(plain.q.dtype) if call.form == "bias" else None,
        gate=gate,
        offsets_shape=_whole_groups(given.shape, call),
        is_replaced=_by_row(is_empty),
    )
    return _unscoring(_by_row(is_masked), _by_row(is_absorbed), given_to_kernel)


def _whole_groups(shape: tuple[int, ...], call: FusedCall) -> tuple[int, ...]:
    """The axes that make one of a kernel's must all vary, or none."""
    varying = {a for axes in call.score_order if any(shape[a] > 1 for a in axes) for a in axes}
    return tuple(size if axis in varying else 1 for axis, size in enumerate(call.scores))


def _arranged(side: jax.Array, call: FusedCall) -> jax.Array:
    return arrange(jnp.broadcast_to(side, _whole_groups(side.shape, call)), call.score_order)


def _by_row(flags: jax.Array) -> jax.Array:
    return flags.swapaxes(1, 2)


def _without(flags: jax.Array | None, x: jax.Array) -> jax.Array:
    return x if flags is None else jnp.where(flags, 0, x)
