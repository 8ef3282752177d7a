"""The gradient of a dense convolution's weights, which sums over images and pixels.

It is a matmul whose left operand is the padded images, packed once and read through tables. A word
holds one pixel of two images, so that it stays whole when the window moves.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from bf16lower_kernels.convolution.geometry import Span
from bf16lower_kernels.native import packing, tasks
from bf16lower_kernels.native.instructions import InstructionSet
from bf16lower_kernels.native.language import (
    Int,
    Pointer,
    Value,
    Variable,
    as_long_as,
    both_ways,
    ceil_div,
    loop,
    smaller,
    unravel,
    where,
)
from bf16lower_kernels.native.operands import (
    Axis,
    Matrix,
    Packed,
    pack_panels,
)
from bf16lower_kernels.native.packing import LONGEST_BLOCK, Pairs, Scaling
from bf16lower_kernels.native.plan import DTYPES, Plan
from bf16lower_kernels.native.product import Block, fill_table

_ELEMENTS_IN_A_TASK = 2**15
_STEPS = LONGEST_BLOCK // 2


class Padding(NamedTuple):
    """Along each of three spans."""

    sizes: tuple[Int, ...]
    before: tuple[Int, ...]
    padded: tuple[Int, ...]

    @classmethod
    def of(cls, spans: Sequence[Span]) -> Padding:
        before = tuple(span.margins[0] for span in spans)
        padded = tuple(span.size + sum(span.margins) for span in spans)
        return cls(tuple(span.size for span in spans), before, padded)

    @property
    def strides(self) -> tuple[int, ...]:
        return self.padded[1] * self.padded[2], self.padded[2], 1

    def runs(self, first: Value, last: Value) -> Iterator[tuple[Value, Value, Value, Value | None]]:
        """Of these padded pixels: each run's image, its start and length, and where it starts in
        that image, which is None in a margin."""
        at = Variable(first)
        with as_long_as(lambda: at.value < last):
            image, *places = unravel(at.value, *self.padded)
            z, y, x = (place - before for place, before in zip(places, self.before, strict=True))
            depth, height, width = self.sizes
            is_in_line = (z >= 0) & (z < depth) & (y >= 0) & (y < height) & (x < width)
            length = where(is_in_line, where(x < 0, 0, width) - x, self.padded[2] - places[2])
            length = smaller(length, last - at.value)
            for is_inside in both_ways(is_in_line & (x >= 0)):
                yield image, at.value, length, (z * height + y) * width + x if is_inside else None
            at.value += length


class Batch(NamedTuple):
    """[images, pixels, channels]."""

    data: Any
    images: Int
    pixels: Int
    channels: Int

    def pairs(self, pair: Value, first: Int, count: Int) -> Pairs:
        size = self.pixels * self.channels
        whole = where(2 * pair + 1 < self.images, count, 0)
        return Pairs(
            self.data + 2 * pair * size + first * self.channels, self.channels, size, count, whole
        )


def correlate(
    images: jax.Array,
    cotangents: jax.Array,
    spans: Sequence[Span],
    *,
    dtype: str,
    instructions: InstructionSet,
) -> jax.Array:
    """[*count, channels, outputs], from [batch, *size, channels] and [batch, *taps, outputs]."""
    batch, channels, outputs = len(images), images.shape[-1], cotangents.shape[-1]
    shape, spans = (
        (*(span.count for span in spans), channels, outputs),
        [*[Span()] * (3 - len(spans)), *spans],
    )
    padding, positions = Padding.of(spans), math.prod(span.taps for span in spans)
    pairs, pixels, rows = ceil_div(batch, 2), math.prod(padding.padded), math.prod(shape[:-1])
    plan = Plan("weight_gradient", instructions, math.prod(shape) * batch * positions)
    source = Batch(plan.operand(images), batch, math.prod(padding.sizes), channels)
    other = Batch(plan.operand(cotangents), batch, positions, outputs)
    result = plan.result("f32" if tasks.needs_f32_result(pairs * positions) else dtype, shape)
    # A whole number of panels lie apart, so that a strip's words are close together.
    panel = instructions.panel
    width, apart = (channels, panel) if channels % panel else (panel, pairs * pixels * panel + 16)
    lanes = (
        (Axis(1, 0), Axis(channels, 1))
        if channels % panel
        else (Axis(channels // panel, apart), Axis(panel, 1))
    )
    by_span = list(zip(spans, padding.strides, strict=True))
    windows = [Axis(span.count, span.stride * stride * width) for span, stride in by_span]
    where_rows = tasks.Rows(
        (*windows, *lanes), (Axis(rows, 0), Axis(channels, 1)), (Axis(1, 0), Axis(rows, outputs))
    )
    corner = sum((span.margins[0] - span.low) * stride * width for span, stride in by_span)
    steps, at_once = (
        plan.scratch("steps", "i64", positions),
        ceil_div(_ELEMENTS_IN_A_TASK, 2 * channels),
    )
    taps = tuple(Axis(span.taps, span.dilation * stride * width) for span, stride in by_span)
    plan.loop(_fill_steps, 1, steps, positions, taps)
    for isa in plan.attempts():
        matrix = Matrix(other.data, outputs, 2 * positions, outputs, False)
        right = Packed.scratch_for(plan, "cotangents", matrix, True, count=pairs)
        words = plan.scratch("images", "i32", channels // width * (pairs * pixels * width + 16))
        scales = plan.scratch("image scales", "f32", pairs * channels) if isa.is_int16 else None
        left = Packed(words, scales, apart, LONGEST_BLOCK, 0, True)
        if isa.is_int16:
            plan.loop(_scale_images, pairs, source, left, plan.flag)
        arguments = source, padding, at_once, left, width, plan.flag
        plan.loop(_pack_image_pairs, ceil_div(pairs * pixels, at_once), *arguments)
        plan.loop(_pack_cotangents, pairs * ceil_div(positions, _STEPS), other, right, plan.flag)
        blocks = [
            Block(
                corner + pair * pixels * width,
                pair * channels,
                pair * right.size + start * panel,
                pair * right.scales_size + start // _STEPS * right.scales_apart,
                start,
                min(positions - start, _STEPS),
            )
            for pair in range(pairs)
            for start in range(0, positions, _STEPS)
        ]
        product = tasks.Product(left, right, steps, where_rows, rows, outputs, result)
        tasks.plan_product(plan, product, blocks, may_split=True)
    return plan.call()[0].astype(DTYPES[dtype])


def _fill_steps(
    isa: InstructionSet, _: Value, table: Pointer, count: Value, axes: tuple[Axis, ...]
) -> None:
    fill_table(isa, table, 0, count, axes)


def _scale_images(
    isa: InstructionSet, pair: Value, source: Batch, packed: Packed, flag: Pointer
) -> None:
    """Windows overlap, so a channel has one scale in all of a pair's blocks."""
    scaling = Scaling(None, packed.scales + pair * source.channels, flag)
    packing.find_column_scales(isa, source.pairs(pair, 0, source.pixels), source.channels, scaling)


def _pack_image_pairs(
    isa: InstructionSet,
    task: Value,
    source: Batch,
    padding: Padding,
    at_once: Value,
    packed: Packed,
    width: Value,
    flag: Pointer,
) -> None:
    last = smaller((task + 1) * at_once, ceil_div(source.images, 2) * math.prod(padding.padded))
    for pair, at, length, pixel in padding.runs(task * at_once, last):
        words, channels = packed.words + at * width, source.channels
        if pixel is None:
            for panel in loop(channels // width):
                packing.fill(isa, words + panel * packed.apart, length * width, 0)
        else:
            scaling = packed.scales and Scaling(None, packed.scales + pair * channels, flag)
            run = source.pairs(pair, pixel, length)
            packing.pack_columns(isa, run, channels, words, width, packed.apart, scaling)


def _pack_cotangents(
    isa: InstructionSet, task: Value, source: Batch, packed: Packed, flag: Pointer
) -> None:
    pair, block = unravel(task, ceil_div(source.pixels, _STEPS))
    run = source.pairs(pair, block * _STEPS, smaller(source.pixels - block * _STEPS, _STEPS))
    target = packed.moved(isa, pair, block=block)
    pack_panels(isa, run, source.channels, target, target.scaling(None, flag))
