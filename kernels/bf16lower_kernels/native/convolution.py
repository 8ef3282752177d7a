"""A dense convolution of channels-last images, as matmuls that read the pixels where they lie.

Each *region* of the result has the same taps meet pixels, so no padding or gap is ever multiplied.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np

from bf16lower_kernels.convolution.geometry import Span, Stretch
from bf16lower_kernels.native import tasks
from bf16lower_kernels.native.instructions import InstructionSet
from bf16lower_kernels.native.language import (
    ceil_div,
)
from bf16lower_kernels.native.operands import (
    Axis,
    Matrix,
    Packed,
    Stack,
    plan_balance,
    plan_left,
    plan_packing,
)
from bf16lower_kernels.native.packing import LONGEST_BLOCK
from bf16lower_kernels.native.plan import DTYPES, Plan
from bf16lower_kernels.native.product import Block
from bf16lower_kernels.native.strides import row_major


def convolve(
    images: jax.Array,
    kernel: jax.Array,
    spans: Sequence[Span],
    *,
    inputs_last: bool,
    reversed_spans: Sequence[int],
    dtype: str,
    instructions: InstructionSet,
) -> jax.Array:
    """The kernel is [*taps, inputs, outputs], or with `inputs_last` [*taps, outputs, inputs]."""
    inputs, outputs = images.shape[-1], kernel.shape[-2 if inputs_last else -1]
    shape, taps = (
        (len(images), *(span.count for span in spans), outputs),
        math.prod(kernel.shape[:-2]),
    )
    numbers = np.flip(np.arange(taps).reshape(kernel.shape[:-2]), tuple(reversed_spans))
    plan = Plan("convolution", instructions, math.prod(shape) * inputs * taps)
    pixels = Matrix(plan.operand(images), math.prod(images.shape[:-1]), inputs, inputs, True)
    matrix = Matrix(plan.operand(kernel), outputs, inputs, kernel.shape[-1], inputs_last)
    weights = Stack(matrix, (Axis(1, 0), Axis(taps, inputs * outputs)))
    is_long = tasks.needs_f32_result(taps * ceil_div(inputs, 2))
    result = plan.result("f32" if is_long else dtype, shape)
    regions = sorted(
        itertools.product(*(span.stretches() for span in spans)), key=_size, reverse=True
    )
    for isa in plan.attempts():
        of_weights, of_pixels = plan_balance(plan, [weights], as_one=True)
        right = Packed.scratch_for(plan, "weights", matrix, True, count=taps).side_by_side(
            isa, matrix, taps
        )
        with plan.together():
            plan_packing(plan, weights, of_weights, 0, right)
            left = plan_left(plan, Stack(pixels, (Axis(1, 0), Axis(1, 0))), of_pixels)
        steps = plan.table(range(LONGEST_BLOCK // 2))
        with plan.together():
            for region in regions:
                blocks = _blocks(isa, region, left, right, numbers, images.shape)
                rows, start = _rows(region, spans, left.apart, images.shape, shape)
                count = len(images) * _size(region)
                product = tasks.Product(left, right, steps, rows, count, outputs, result + start)
                tasks.plan_product(plan, product, blocks if isa.is_int16 else _joined(isa, blocks))
    return plan.call()[0].astype(DTYPES[dtype])


def _size(region: Sequence[Stretch]) -> int:
    return math.prod(stretch.count for stretch in region)


def _blocks(
    isa: InstructionSet,
    region: Sequence[Stretch],
    left: Packed,
    right: Packed,
    numbers: np.ndarray,
    shape: Sequence[int],
) -> list[Block]:
    """Those of each tap that meets a pixel. `numbers` says where each tap is in the kernel."""
    blocks, strides = list[Block](), row_major(shape[1:-1])
    by_channel = tasks.blocks_of(isa, left, right, shape[-1])
    for met in itertools.product(*(stretch.met for stretch in region)):
        taps, places = zip(*met, strict=True)
        tap, pixel = int(numbers[taps]), sum(map(int.__mul__, places, strides))
        offsets = pixel * left.apart, pixel, tap * right.size, tap * right.scales_size, 0, 0
        blocks += (Block(*map(int.__add__, block, offsets)) for block in by_channel)
    return blocks


def _joined(isa: InstructionSet, blocks: list[Block]) -> list[Block]:
    """With no scales, taps that are neighbours in both operands are one block."""
    joined = blocks[:1]
    for block in blocks[1:]:
        last = joined[-1]
        is_next = (block.left, block.right) == (
            last.left + last.steps,
            last.right + last.steps * isa.panel,
        )
        if is_next and last.steps + block.steps <= LONGEST_BLOCK // 2:
            joined[-1] = last._replace(steps=last.steps + block.steps)
        else:
            joined.append(block)
    return joined


def _rows(
    region: Sequence[Stretch],
    spans: Sequence[Span],
    apart: int,
    images: Sequence[int],
    result: Sequence[int],
) -> tuple[tasks.Rows, int]:
    """With where the first lies in the result. `apart` is the words from one pixel to the next."""
    sizes = [images[0], *(stretch.count for stretch in region)]
    in_pixels = list(map(int.__mul__, [1, *(each.step for each in region)], row_major(images[:-1])))
    in_result = list(map(int.__mul__, [1, *(span.period for span in spans)], row_major(result)))
    start = sum(map(int.__mul__, (each.first for each in region), row_major(result)[1:]))
    # A table is filled fastest when its last axis is long, so those of size 1 go first.
    kept = [axis for axis, size in enumerate(sizes) if size > 1]
    tables = ([stride * apart for stride in in_pixels], in_pixels, in_result)
    axes = (
        (*[Axis(1, 0)] * (4 - len(kept)), *(Axis(sizes[a], each[a]) for a in kept))
        for each in tables
    )
    return tasks.Rows(*axes), start
