"""Where an array's elements lie. This module imports neither JAX nor LLVM."""

import math
from collections.abc import Sequence

Axes = tuple[tuple[int, int], ...]  # The size and the stride of each.


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a whole array, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def merged(shape: Sequence[int], strides: Sequence[int]) -> Axes:
    """With neighbours as one where a single stride describes both, and without axes of size 1."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size > 1:
            is_joined = axes and axes[-1][1] == size * stride
            axes.append((size * axes.pop()[0] if is_joined else size, stride))
    return tuple(axes)
