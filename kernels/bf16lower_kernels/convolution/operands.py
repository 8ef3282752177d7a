"""Bring a convolution's arrays to one order of axes, and back. XLA merges the transposes."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from bf16lower_kernels.convolution.geometry import Geometry, ImageAxes, Span


def arranged(
    images: jax.Array, kernel: jax.Array, geometry: Geometry
) -> tuple[jax.Array, jax.Array, list[Span]]:
    """[batch, *size, groups, inputs] and [outputs, *taps, groups, inputs], with a span or more."""
    if geometry.reversed:
        kernel = lax.rev(kernel, [geometry.kernel.spatial[span] for span in geometry.reversed])
    images = _grouped(images, geometry.images, geometry.groups, geometry.groups_batch)
    kernel = _grouped(kernel, geometry.kernel, geometry.groups, True)
    if not geometry.spans:
        return lax.expand_dims(images, [1]), lax.expand_dims(kernel, [1]), [Span()]
    return images, kernel, list(geometry.spans)


def _grouped(array: jax.Array, axes: ImageAxes, groups: int, in_outer: bool) -> jax.Array:
    at, shape = axes.outer if in_outer else axes.inner, array.shape
    array = lax.reshape(array, (*shape[:at], groups, shape[at] // groups, *shape[at + 1 :]))
    outer, inner, *spatial = (a + (a >= at) for a in (axes.outer, axes.inner, *axes.spatial))
    return lax.transpose(array, (outer, *spatial, at, inner))


def as_result(result: jax.Array, geometry: Geometry) -> jax.Array:
    """From the elements of [batch, *count, groups, outputs], in any shape."""
    counts, axes = (span.count for span in geometry.spans), geometry.result
    result = lax.reshape(result, (geometry.batch, *counts, geometry.groups * geometry.outputs))
    return lax.transpose(result, np.argsort([axes.outer, *axes.spatial, axes.inner]).tolist())


def merged(array: jax.Array, first: int, count: int = 2) -> jax.Array:
    """With `count` axes from the `first` on as one."""
    shape, first = array.shape, first % array.ndim
    size = int(np.prod(shape[first : first + count]))
    return lax.reshape(array, (*shape[:first], size, *shape[first + count :]))


def spatial(spans: Sequence[Span], first: int = 1) -> range:
    return range(first, first + len(spans))
