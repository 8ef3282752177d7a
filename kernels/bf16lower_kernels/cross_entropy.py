"""Softmax cross-entropy in f32, from a few statistics of each row, with a fused gradient.

The label's own term is kept out of the sum of exponentials. A confident row's loss is then
`log1p` of a small number, and its gradient never takes 1 from a probability that is nearly 1.

Labels are int32 here: a class, `IGNORED` or `INVALID`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

IGNORED = -1  # The row's loss and gradient are 0.
INVALID = -2  # The row's loss and gradient are NaN.


class LossOptions(NamedTuple):
    """The settings of a cross-entropy that are fixed when it is traced."""

    label_smoothing: float = 0.0
    z_loss: float = 0.0


class RowStatistics(NamedTuple):
    """All that the loss needs to know of some classes of each row."""

    peak: jax.Array  # The largest logit, but never -inf.
    others: jax.Array  # The sum of exp(logit - peak) over all classes but the label.
    label_logit: jax.Array  # 0 if the label is not among these classes.
    # For label smoothing alone. It skips masked classes, or their -inf would be the loss.
    unmasked: jax.Array
    shifted_sum: jax.Array  # The sum of logit - peak.

    @classmethod
    def empty(cls, like: jax.Array) -> "RowStatistics":
        zeros = jnp.zeros_like(like)
        return cls(zeros + jnp.finfo(like.dtype).min, zeros, zeros, zeros, zeros)

    @classmethod
    def of(cls, logits: jax.Array, places: jax.Array, options: LossOptions) -> "RowStatistics":
        """`places` says where each row's label is among `logits`; it may be out of range."""
        label_logit = _label_logits(logits, places)
        logits = logits.astype(label_logit.dtype)
        peak = jnp.maximum(lax.stop_gradient(logits).max(-1), jnp.finfo(logits.dtype).min)
        shifted = logits - peak[..., None]
        others = jnp.where(_is_label(logits, places), 0, jnp.exp(shifted)).sum(-1)
        unmasked = shifted_sum = jnp.zeros_like(peak)
        if options.label_smoothing:
            masked = jnp.isneginf(logits)
            unmasked = (~masked).sum(-1, dtype=logits.dtype)
            shifted_sum = jnp.where(masked, 0, shifted).sum(-1)
        return cls(peak, others, label_logit, unmasked, shifted_sum)

    def merge(self, other: "RowStatistics") -> "RowStatistics":
        peak = jnp.maximum(self.peak, other.peak)
        drop, other_drop = self.peak - peak, other.peak - peak
        return RowStatistics(
            peak,
            self.others * jnp.exp(drop) + other.others * jnp.exp(other_drop),
            self.label_logit + other.label_logit,
            self.unmasked + other.unmasked,
            (self.shifted_sum + self.unmasked * drop)
            + (other.shifted_sum + other.unmasked * other_drop),
        )

    @property
    def log_total(self) -> jax.Array:
        """The log of the sum of exp(logit - peak)."""
        return jnp.log1p(self.others + jnp.expm1(self.label_logit - self.peak))


def accumulator_dtype(*arrays: jax.Array) -> jnp.dtype:
    wide = any(array.dtype == jnp.float64 for array in arrays)
    return jnp.dtype(jnp.float64 if wide else jnp.float32)


def _is_label(logits: jax.Array, places: jax.Array) -> jax.Array:
    classes = jnp.arange(logits.shape[-1], dtype=jnp.int32)
    return places[..., None] == lax.expand_dims(classes, range(places.ndim))


def _label_logits(logits: jax.Array, places: jax.Array) -> jax.Array:
    dtype = accumulator_dtype(logits)
    if jax.typeof(logits).sharding.spec[-1] is not None:
        # An explicit mesh refuses to gather along a sharded axis.
        return jnp.where(_is_label(logits, places), logits, 0).sum(-1, dtype=dtype)
    clipped = jnp.clip(places, 0, logits.shape[-1] - 1)
    picked = jnp.take_along_axis(logits, clipped[..., None], -1, mode="promise_in_bounds")
    return jnp.where(places == clipped, picked[..., 0].astype(dtype), 0)


def row_losses(stats: RowStatistics, labels: jax.Array, options: LossOptions) -> jax.Array:
    smoothing, z_loss = options
    target = stats.label_logit - stats.peak
    if smoothing:
        target = (1 - smoothing) * target + smoothing * stats.shifted_sum / stats.unmasked
    losses = stats.log_total - target
    if z_loss:
        losses += z_loss * jnp.square(stats.peak + stats.log_total)
    return jnp.where(labels == IGNORED, 0, jnp.where(labels == INVALID, jnp.nan, losses))


def logits_gradient(
    logits: jax.Array,
    places: jax.Array,
    stats: RowStatistics,
    labels: jax.Array,
    cotangent: jax.Array,
    options: LossOptions,
) -> jax.Array:
    """The gradient for any run of classes, given the statistics of the whole rows."""
    smoothing, z_loss = options
    logits, log_total = logits.astype(stats.peak.dtype), stats.log_total
    probabilities = jnp.exp(logits - stats.peak[..., None] - log_total[..., None])
    at_label = smoothing - stats.others * jnp.exp(-log_total)
    gradient = jnp.where(_is_label(logits, places), at_label[..., None], probabilities)
    if smoothing:
        gradient -= jnp.where(jnp.isneginf(logits), 0, (smoothing / stats.unmasked)[..., None])
    if z_loss:
        gradient += (2 * z_loss * (stats.peak + log_total))[..., None] * probabilities
    gradient *= jnp.where(labels == INVALID, jnp.nan, cotangent)[..., None]
    return jnp.where((labels == IGNORED)[..., None], 0, gradient)


Residuals = tuple[jax.Array, jax.Array, RowStatistics]


def forward(
    logits: jax.Array, labels: jax.Array, options: LossOptions
) -> tuple[jax.Array, Residuals]:
    stats = RowStatistics.of(logits, labels, options)
    return row_losses(stats, labels, options), (logits, labels, stats)


def backward(
    options: LossOptions, residuals: Residuals, cotangent: jax.Array
) -> tuple[jax.Array, None]:
    logits, labels, stats = residuals
    gradient = logits_gradient(logits, labels, stats, labels, cotangent, options)
    return gradient.astype(logits.dtype), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def cross_entropy(logits: jax.Array, labels: jax.Array, options: LossOptions) -> jax.Array:
    """The loss of each row of `logits`."""
    return forward(logits, labels, options)[0]


cross_entropy.defvjp(forward, backward)
