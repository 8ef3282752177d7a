"""Convolutions with a small kernel: a forward pass, or the gradient of its input."""

import functools
from dataclasses import replace

import jax
import numpy as np
from jax import lax

from bf16lower_kernels.convolution.geometry import Geometry, Span
from bf16lower_kernels.convolution.onednn import convolve, padded
from bf16lower_kernels.convolution.operands import arranged, as_result, merged, spatial


def direct(images: jax.Array, kernel: jax.Array, *, geometry: Geometry, dtype: str) -> jax.Array:
    """One call, with any gaps in the images filled with zeros."""
    images, kernel, spans = arranged(images, kernel, geometry)
    kernel = lax.transpose(kernel, (*spatial(spans), len(spans) + 2, len(spans) + 1, 0))
    return as_result(convolve(merged(images, -2), merged(kernel, -2), spans, dtype), geometry)


def by_phases(images: jax.Array, kernel: jax.Array, *, geometry: Geometry, dtype: str) -> jax.Array:
    """For images with gaps, and no stride or dilation beside them.

    The results at one offset from an input, a phase, all use the same taps. So each phase is a
    convolution without gaps, and one call computes all that have as many taps, as further output
    features. Zeros in place of the missing taps would turn an infinity into NaNs around it.
    """
    images, kernel, spans = arranged(images, kernel, geometry)
    images, rank = merged(images, -2), len(spans)
    dense = [_without_gaps(span) for span in spans]

    def phases(chosen: tuple[tuple[range, int], ...]) -> jax.Array:
        """[batch, *count, groups, *offsets, outputs], for the phases `chosen` along some spans."""
        if len(chosen) < rank:
            runs = _runs_of_phases(spans[len(chosen)])
            return lax.concatenate([phases((*chosen, run)) for run in runs], rank + 2 + len(chosen))
        part = kernel
        for axis, span, (offsets, taps) in zip(spatial(spans), spans, chosen, strict=True):
            part = part.take(np.add.outer(np.arange(taps) * span.gap, offsets).ravel(), axis)
        split = [size for offsets, taps in chosen for size in (taps, len(offsets))]
        part = lax.reshape(part, (len(part), *split, *part.shape[-2:]))
        by_tap, by_offset = range(1, 2 * rank, 2), range(2, 2 * rank + 1, 2)
        part = lax.transpose(part, (*by_tap, 2 * rank + 2, 2 * rank + 1, *by_offset, 0))
        windows = [replace(span, taps=taps) for span, (_, taps) in zip(dense, chosen, strict=True)]
        result = convolve(images, merged(part, rank + 1, rank + 2), windows, dtype)
        return lax.reshape(result, (*result.shape[:-1], geometry.groups, *split[1::2], len(kernel)))

    pairs = [axis for at in spatial(spans) for axis in (at, at + rank + 1)]
    result = lax.transpose(phases(()), (0, *pairs, rank + 1, 2 * rank + 2))
    empty = {2 * at: (max(span.gap - span.taps, 0), 0, 0) for at, span in enumerate(spans, 1)}
    result = padded(result, empty)
    for axis, (span, whole) in enumerate(zip(spans, dense, strict=True), 1):
        first = (whole.low + 1) * span.gap - 1 - span.low if span.gap > 1 else 0
        result = lax.slice_in_dim(merged(result, axis), first, first + span.count, axis=axis)
    return as_result(result, geometry)


def _runs_of_phases(span: Span) -> list[tuple[range, int]]:
    """The first taps of the phases that have as many taps, and how many. A later tap serves an
    earlier result, so they descend."""
    taps, spare = divmod(span.taps, span.gap)
    runs = (range(span.gap - 1, spare - 1, -1), taps), (range(spare - 1, -1, -1), taps + 1)
    return [(offsets, count) for offsets, count in runs if offsets and count]


def by_taps(images: jax.Array, kernel: jax.Array, *, geometry: Geometry, dtype: str) -> jax.Array:
    """With one input in each group: the sum of the shifted images, each times its tap.

    This is for the dilations that oneDNN's depthwise kernels do not take.
    """
    images, kernel, spans = arranged(images, kernel, geometry)
    images = padded(images, {a: (s.low, s.high, s.gap - 1) for a, s in enumerate(spans, 1)})
    images = lax.optimization_barrier(images)  # Or each tap would compute them again.
    terms = []
    for tap in np.ndindex(*(span.taps for span in spans)):
        corners = [at * span.dilation for at, span in zip(tap, spans, strict=True)]
        cuts = (
            slice(corner, corner + (span.count - 1) * span.stride + 1, span.stride)
            for corner, span in zip(corners, spans, strict=True)
        )
        weights = kernel[:, *tap, :, 0].T.astype("float32")
        shifted = images[:, *cuts].astype("float32")
        terms.append(shifted * lax.expand_dims(weights, range(len(spans) + 1)))
    return as_result(functools.reduce(lax.add, terms).astype(dtype), geometry)


def _without_gaps(span: Span) -> Span:
    if span.gap == 1:
        return span
    low, last = span.low // span.gap, -((span.low + 1 - span.count) // span.gap)
    return replace(span, taps=-(-span.taps // span.gap), count=low + last + 1, low=low, gap=1)
