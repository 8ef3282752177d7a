"""The inner product that every kernel calls, on packed words.

Tables say where the left operand's rows and steps lie, so a convolution's patches are read in
place. Each element is summed in one order, however the result is shared out among threads.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from bf16lower_kernels.native.compiling import routine
from bf16lower_kernels.native.instructions import InstructionSet
from bf16lower_kernels.native.language import (
    BYTES,
    F32,
    I32,
    Int,
    Pointer,
    Value,
    Variable,
    as_long_as,
    both_ways,
    constant,
    fma,
    instruction,
    loop,
    pieces,
    smaller,
    when,
)
from bf16lower_kernels.native.operands import Axis, offset_of

_UNROLLED = 4


class Left(NamedTuple):
    """Its word for a row and a step is at `rows[row] + steps[step]`, past a block's own offset."""

    words: Any
    scales: Any  # None for bf16, as the next is.
    scale_rows: Any
    rows: Any
    steps: Any


class Right(NamedTuple):
    """Words of [panels, steps, panel], and a scale for each column."""

    words: Any
    scales: Any
    panels_apart: Int


class Block(NamedTuple):
    """A row of the table of blocks: a stretch of the contraction, as offsets into the operands."""

    left: Int
    left_scales: Int
    right: Int
    right_scales: Int
    first_step: Int  # In the left operand's table.
    steps: Int


class Target(NamedTuple):
    """Where the result goes."""

    data: Any
    rows: Any  # A table.
    is_added: Int  # To what is there.


@routine
def fill_table(
    isa: InstructionSet, table: Pointer, first: Value, count: Value, axes: tuple[Axis, ...]
) -> None:
    """With the offsets of `count` items from the `first` on."""
    done, inner = Variable(0), axes[-1]
    with as_long_as(lambda: done.value < count):
        index = first + done.value
        start, run = (
            offset_of(index, axes),
            smaller(inner.size - index % inner.size, count - done.value),
        )
        for step in loop(run):
            table[done.value + step] = start + step * inner.stride
        done.value += run


@routine
def multiply(
    isa: InstructionSet,
    left: Left,
    right: Right,
    blocks: Pointer,
    block_count: Value,
    rows: Value,
    columns: Value,
    target: Target,
) -> None:
    tile = Pointer.on_stack("f32", isa.strip * isa.panel)
    for row, height in pieces(rows, isa.strip):
        # Past the end, the last row is computed again, and not stored.
        strip = [smaller(row + n, rows - 1) for n in range(isa.strip)]
        for column, width in pieces(columns, isa.panel):
            for each in strip:
                for at in range(0, isa.panel, 64 // BYTES[target.data.dtype]):
                    (target.data + target.rows[each] + column + at).prefetch()
            words = right.words + column // isa.panel * right.panels_apart
            panel = Right(words, right.scales and right.scales + column, 0)
            _sum_tile(isa, left, strip, panel, blocks, block_count, tile)
            _store_tile(isa, tile, target._replace(data=target.data + column), row, height, width)


def _sum_tile(
    isa: InstructionSet,
    left: Left,
    strip: list[Value],
    right: Right,
    blocks: Pointer,
    block_count: Value,
    tile: Pointer,
) -> None:
    lanes, zeros = isa.lanes, constant(0, I32 if isa.is_int16 else F32, isa.lanes)
    sums = [[Variable(zeros) for _ in range(2)] for _ in strip]
    places = [[tile + (2 * n + half) * lanes for half in range(2)] for n in range(len(strip))]
    for place in (each for line in places for each in line) if isa.is_int16 else ():
        place.store(constant(0.0, lanes=lanes))
    for number in loop(block_count):
        block = Block(*(blocks[number * len(Block._fields) + n] for n in range(len(Block._fields))))
        starts = [left.words + block.left + left.rows[row] for row in strip]
        _sum_block(
            isa, starts, left.steps + block.first_step, block.steps, right.words + block.right, sums
        )
        if isa.is_int16:
            across = [(right.scales + block.right_scales + at).load(lanes) for at in (0, lanes)]
            for row, totals, line in zip(strip, sums, places, strict=True):
                down = left.scales[block.left_scales + left.scale_rows[row]].repeated(lanes)
                for total, place, scale in zip(totals, line, across, strict=True):
                    # The product of two scales could underflow where the result does not.
                    place.store(fma(total.value.to(F32) * down, scale, place.load(lanes)))
                    total.value = zeros
    for totals, line in () if isa.is_int16 else zip(sums, places, strict=True):
        for total, place in zip(totals, line, strict=True):
            place.store(total.value)


def _sum_block(
    isa: InstructionSet,
    rows: list[Pointer],
    steps: Pointer,
    count: Value,
    panel: Pointer,
    sums: list[list[Variable]],
) -> None:
    def add_step(step: Value) -> None:
        offset = steps[step]
        across = [(panel + step * isa.panel + at).load(isa.lanes) for at in (0, isa.lanes)]
        for row, totals in zip(rows, sums, strict=True):
            down = row[offset].repeated(isa.lanes)
            for total, words in zip(totals, across, strict=True):
                total.value = add_pair_products(isa, total.value, down, words)

    whole = count // _UNROLLED * _UNROLLED if isa.product != "vfmadd" else 0
    for step in loop(0, whole, _UNROLLED) if isa.product != "vfmadd" else ():
        for further in range(_UNROLLED):
            add_step(step + further)
    for step in loop(whole, count):
        add_step(step)


def add_pair_products(isa: InstructionSet, total: Value, one: Value, other: Value) -> Value:
    """To each lane of `total`, the two products of the halves of two words."""
    if isa.product == "vfmadd":
        lows = ((words << 16).bits_as(F32) for words in (one, other))
        highs = ((words & -(2**16)).bits_as(F32) for words in (one, other))
        return fma(*highs, fma(*lows, total))
    if isa.product == "vpmaddwd":
        products = instruction("vpmaddwd $2, $1, $0", "=v,v,v", one, other)
        return instruction("vpaddd $2, $1, $0", "=v,0,v", total, products)
    encoding = "{vex} " if isa.lanes == 8 else ""
    return instruction(f"{encoding}{isa.product} $3, $2, $0", "=v,0,v,v", total, one, other)


def _store_tile(
    isa: InstructionSet, tile: Pointer, target: Target, row: Value, height: Value, width: Value
) -> None:
    for is_whole in both_ways(width.equals(isa.panel)):
        count = None if is_whole else width
        for n in loop(height):
            place = target.data + target.rows[row + n]
            line = Variable((tile + n * isa.panel).load(isa.panel))
            if target.data.dtype == "f32":
                with when(target.is_added > 0):
                    line.value += place.load(isa.panel, count)
            place.store(line.value, count)
