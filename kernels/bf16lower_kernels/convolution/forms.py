"""The ways to write a convolution, or either of its gradients, with the kernels at hand."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from bf16lower_kernels.convolution.geometry import Geometry, Span, trimmed
from bf16lower_kernels.convolution.onednn import convolve, padded
from bf16lower_kernels.convolution.operands import arranged, as_result, merged, spatial
from bf16lower_kernels.native.instructions import InstructionSet

# Convolutions with a small kernel: a forward pass, or the gradient of its input.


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


# Convolutions whose kernel is a whole image: the gradient of a layer's weights.
#
# Here the batch is the layer's input features, and the sum runs over the layer's batch and pixels.

# What oneDNN's innermost sum needs to run at full speed.
_FEWEST_INPUTS = {"bfloat16": 16, "float32": 4}


def along_rows(
    images: jax.Array, kernel: jax.Array, *, geometry: Geometry, dtype: str
) -> jax.Array:
    """oneDNN fills its registers along a row of the result, and these rows are only a few taps
    long. So the batch is interleaved with the last axis, which the kernel then steps over."""
    images, kernel, spans = arranged(images, kernel, geometry)
    if is_swapped := geometry.is_better_swapped:  # As in a transposed layer's gradient.
        images, kernel, spans = kernel, images, [span.swapped() for span in spans]
    rank = len(spans)
    images, kernel = (
        lax.transpose(a, (rank + 2, *spatial(spans), rank + 1, 0)) for a in (images, kernel)
    )
    images, kernel, spans = _in_blocks(images, kernel, spans)
    *others, last = spans
    if last.stride > 1 or last.gap > 1:
        images, kernel = (lax.expand_dims(each, [rank + 1]) for each in (images, kernel))
        others, last = spans, Span()
    batch, at = images.shape[-1], len(others) + 1
    rows = Span(last.size * batch, last.taps, last.count * batch, last.low * batch)
    rows = trimmed(replace(rows, dilation=last.dilation * batch))
    images = lax.transpose(images, (*range(1, at + 1), at + 2, at + 1, 0))
    images = lax.expand_dims(merged(merged(images, -2), at - 1), [0])
    result = convolve(images, merged(kernel, -2), [*others, rows], dtype, inputs_first=True)

    result = lax.reshape(result, (*(span.count for span in spans), batch, *kernel.shape[-2:]))
    if is_swapped:
        result = lax.transpose(
            lax.rev(result, range(rank)), (*range(rank), rank + 2, rank + 1, rank)
        )
    return as_result(lax.transpose(result, (rank, *range(rank), rank + 1, rank + 2)), geometry)


def _in_blocks(
    images: jax.Array, kernel: jax.Array, spans: list[Span]
) -> tuple[jax.Array, jax.Array, list[Span]]:
    """Lengthen a short sum over the inputs, by making blocks of the first span further inputs.

    The arrays are [inputs, *size, groups, features]. The blocks of the images overlap.
    """
    first, inputs, fewest = spans[0], len(images), _FEWEST_INPUTS[images.dtype.name]
    overlap = (first.count - 1) * first.stride
    fitting = [
        count
        for count in range(2, 2 * fewest // inputs + 1)
        if first.taps % count == 0 and 2 * overlap <= first.taps // count * first.dilation
    ]
    if inputs >= fewest // 2 or not fitting:
        return images, kernel, spans
    count = fitting[-1]
    block = replace(first, taps=first.taps // count, low=0, gap=1)
    block, step = replace(block, size=block.reach), block.taps * block.dilation
    beyond = (count + 1) * step - first.reach
    images = padded(images, {1: (first.low, first.high + beyond, first.gap - 1)})
    rows = lax.reshape(images, (inputs, count + 1, step, *images.shape[2:]))
    parts = [rows[:, :-1, : block.size], rows[:, 1:, : max(block.size - step, 0)]]
    # Fused with the transpose that follows, this would not be vectorized.
    images = lax.optimization_barrier(merged(lax.concatenate(parts, 2), 0))
    kernel = lax.reshape(kernel, (inputs * count, block.taps, *kernel.shape[2:]))
    return images, kernel, [trimmed(block), *spans[1:]]


def depthwise(images: jax.Array, kernel: jax.Array, *, geometry: Geometry, dtype: str) -> jax.Array:
    """With one feature in each group, the sum over the layer's batch becomes one more span.

    That leaves a depthwise convolution of the arrays as they lie in memory.
    """
    images, kernel, spans = arranged(images, kernel, geometry)
    order = (0, len(spans) + 2, *spatial(spans), len(spans) + 1)
    images, kernel = lax.transpose(images, order), lax.transpose(kernel, order)
    return as_result(_without_dilations(images, kernel, spans, dtype), geometry)


def _without_dilations(
    images: jax.Array, kernel: jax.Array, spans: list[Span], dtype: str
) -> jax.Array:
    """[*count, groups], from [1, inputs, *size, groups]. oneDNN's depthwise kernel takes no
    dilation, and zeros between the taps would turn an infinity into NaNs where no tap meets it. So
    each set of results that reads the same pixels gets just those."""
    number = next((n for n, span in enumerate(spans) if span.dilation > 1), None)
    if number is None:
        return _dense_depthwise(images, kernel, spans, dtype)
    span, axis = spans[number], number + 2
    images = padded(images, {axis: (span.low, span.high, span.gap - 1)})
    period = span.dilation // math.gcd(span.stride, span.dilation)
    parts, order = [], list[int]()
    for first in range(min(period, span.count)):
        results = range(first, span.count, period)
        pixels = lax.slice_in_dim(images, first * span.stride, None, span.dilation, axis)
        stride = period * span.stride // span.dilation
        dense = trimmed(Span(pixels.shape[axis], span.taps, len(results), stride=stride))
        its_spans = [*spans[:number], dense, *spans[number + 1 :]]
        parts.append(_without_dilations(pixels, kernel, its_spans, dtype))
        order += results
    return lax.concatenate(parts, number).take(np.argsort(order), number)


def _dense_depthwise(
    images: jax.Array, kernel: jax.Array, spans: list[Span], dtype: str
) -> jax.Array:
    inputs, shape = images.shape[1], (*(span.count for span in spans), images.shape[-1])
    if len(spans) < 3:
        result = convolve(images, kernel, [Span(inputs, inputs), *spans], dtype, inputs_first=True)
        return lax.reshape(result, shape)
    # There is no fourth span, so each of the layer's images gets groups of its own.
    images, kernel = (merged(lax.transpose(a, (0, 2, 3, 4, 1, 5)), -2) for a in (images, kernel))
    parts = convolve(images, kernel, spans, "float32", inputs_first=True)
    parts = lax.reshape(parts, (*shape[:-1], inputs, shape[-1]))
    return lax.convert_element_type(parts.sum(-2), dtype)


def as_matmul(images: jax.Array, kernel: jax.Array, *, geometry: Geometry, dtype: str) -> jax.Array:
    """With one position, as for a layer of 1 × 1, there is too little result to share out."""
    images, kernel, spans = arranged(images, kernel, geometry)
    images = padded(images, {a: (s.low, s.high, s.gap - 1) for a, s in enumerate(spans, 1)})
    images = lax.slice(
        images, [0] * images.ndim, images.shape, [1, *(s.dilation for s in spans), 1, 1]
    )
    order = (len(spans) + 2, *spatial(spans), len(spans) + 1, 0)
    images, kernel = (
        merged(merged(lax.transpose(a, order), -2), 0, len(spans) + 1) for a in (images, kernel)
    )
    summed = (((0,), (0,)), ((), ()))
    if geometry.batch > geometry.outputs:  # XLA transposes the left operand.
        result = lax.dot_general(kernel, images, summed, preferred_element_type="float32").T
    else:
        result = lax.dot_general(images, kernel, summed, preferred_element_type="float32")
    return as_result(lax.convert_element_type(result, dtype), geometry)


# By our own kernels, which take any window. There is one group.


def native(
    images: jax.Array,
    kernel: jax.Array,
    *,
    geometry: Geometry,
    dtype: str,
    instructions: InstructionSet,
) -> jax.Array:
    from bf16lower_kernels.native.convolution import convolve

    inputs_last = geometry.kernel.inner > geometry.kernel.outer
    images, kernel, spans = arranged(images, kernel, replace(geometry, reversed=()))
    features = (0, len(spans) + 1) if inputs_last else (len(spans) + 1, 0)
    kernel = lax.transpose(merged(kernel, -2), (*spatial(spans), *features))
    options: dict[str, Any] = {"inputs_last": inputs_last, "reversed_spans": geometry.reversed}
    result = convolve(
        merged(images, -2), kernel, spans, **options, dtype=dtype, instructions=instructions
    )
    return as_result(result, geometry)


def native_weight_gradient(
    images: jax.Array,
    kernel: jax.Array,
    *,
    geometry: Geometry,
    dtype: str,
    instructions: InstructionSet,
) -> jax.Array:
    from bf16lower_kernels.native.weight_gradient import correlate

    images, kernel, spans = arranged(images, kernel, geometry)
    rank = len(spans)
    arrays = [
        lax.transpose(merged(a, -2), (rank + 1, *spatial(spans), 0)) for a in (images, kernel)
    ]
    if geometry.is_better_swapped:  # As in a transposed layer's gradient.
        spans = [span.swapped() for span in spans]
        result = correlate(arrays[1], arrays[0], spans, dtype=dtype, instructions=instructions)
        result = lax.rev(result, range(rank)).swapaxes(-1, -2)
    else:
        result = correlate(arrays[0], arrays[1], spans, dtype=dtype, instructions=instructions)
    return as_result(lax.transpose(result, (rank, *range(rank), rank + 1)), geometry)
