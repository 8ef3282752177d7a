"""Share a large product out among threads, in pieces that stay in a core's own cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from bf16lower_kernels.native.instructions import InstructionSet
from bf16lower_kernels.native.language import (
    Int,
    Pointer,
    Value,
    Variable,
    ceil_div,
    constant,
    loop,
    pieces,
    smaller,
    unravel,
    vectors,
)
from bf16lower_kernels.native.operands import Axis, Packed
from bf16lower_kernels.native.plan import Plan
from bf16lower_kernels.native.product import Block, Left, Right, Target, fill_table, multiply

_FEWEST_ROWS, _MOST_ROWS = 64, 256  # Of a task.
_CACHED_WORDS = 2**16  # Of the right operand, which a task reads again for each strip.
_MOST_STEPS = 1024  # That are summed in registers, before a sum goes to memory.
_WORK_IN_A_TASK = 2**23
_FEWEST_TASKS = 32
_SUMS_IN_A_TASK = 2**12


class Rows(NamedTuple):
    """Where each row lies: in the left operand's words and its scales, and in the result."""

    words: tuple[Axis, ...]
    scales: tuple[Axis, ...]
    result: tuple[Axis, ...]


class Product(NamedTuple):
    """A stack of `items` results of [rows, columns]."""

    left: Packed
    right: Packed
    steps: Any  # The left operand's table.
    where: Rows
    rows: Int
    columns: Int
    result: Any
    items: Int = 1

    @property
    def size(self) -> Int:
        return self.items * self.rows * self.columns


def needs_f32_result(steps: int) -> bool:
    """Whether partial sums go to memory."""
    return steps > 2 * _MOST_STEPS


def plan_product(
    plan: Plan,
    product: Product,
    blocks: Sequence[Block],
    may_split: bool = False,
    is_added: bool = False,
) -> None:
    """If it `may_split`, as a dense result may, one too small to share out becomes several sums."""
    isa, steps, result = plan.instructions, sum(block.steps for block in blocks), product.result
    splits = min(_FEWEST_TASKS // ceil_div(product.size, 128 * 128), steps // _MOST_STEPS)
    splits = max(splits, 1) if may_split else 1
    at_once = in_split = max(ceil_div(len(blocks), splits), 1)
    longest = max((block.steps for block in blocks), default=1)
    if needs_f32_result(steps // splits):
        at_once = _evenly(in_split, _MOST_STEPS // longest, 1)
    width = _evenly(product.columns, _CACHED_WORDS // (at_once * longest), isa.panel)
    height = _WORK_IN_A_TASK // (2 * width * in_split * longest)
    height = _evenly(product.rows, min(max(height, _FEWEST_ROWS), _MOST_ROWS), isa.panel)
    pieces = product.items * ceil_div(product.rows, height) * ceil_div(product.columns, width)
    if splits > 1:
        product = product._replace(result=plan.scratch("splits", "f32", splits * product.size))
    cuts = height, width, len(blocks), in_split, at_once
    adds = int(is_added and splits == 1)
    plan.loop(_multiply_piece, splits * pieces, product, plan.table(blocks), cuts, adds)
    if splits > 1:
        plan_sums(plan, product.result, splits, product.size, result, is_added=is_added)


def plan_sums(
    plan: Plan,
    parts: Any,
    count: int,
    size: int,
    result: Any,
    items: int = 1,
    is_added: bool = False,
) -> None:
    """Add up partial sums of [items, count, size], always in one order."""
    tasks = items * ceil_div(size, _SUMS_IN_A_TASK)
    plan.loop(_add_parts, tasks, parts, count, size, result, is_added)


def _add_parts(
    isa: InstructionSet,
    task: Value,
    parts: Pointer,
    number: Value,
    size: Value,
    result: Pointer,
    is_added: bool,
) -> None:
    item, piece = unravel(task, ceil_div(size, _SUMS_IN_A_TASK))
    first = piece * _SUMS_IN_A_TASK
    for at, count in vectors(smaller(size - first, _SUMS_IN_A_TASK), isa.panel):
        place = result + item * size + first + at
        total = Variable(
            place.load(isa.panel, count) if is_added else constant(0.0, lanes=isa.panel)
        )
        for part in loop(item * number, (item + 1) * number):
            total.value += (parts + part * size + first + at).load(isa.panel, count)
        place.store(total.value, count)


def _evenly(size: int, most: int, step: int) -> int:
    """The length of equal pieces, in whole steps."""
    return int(ceil_div(size, ceil_div(size, max(most // step, 1) * step) * step) * step)


def _multiply_piece(
    isa: InstructionSet,
    task: Value,
    product: Product,
    blocks: Pointer,
    cuts: tuple[Value, ...],
    is_added: Value,
) -> None:
    height, width, block_count, in_split, at_once = cuts
    counts = ceil_div(product.columns, width), ceil_div(product.rows, height)
    split, item, across, down = unravel(task, product.items, *counts)
    row, column = down * height, across * width
    rows, columns = smaller(product.rows - row, height), smaller(product.columns - column, width)

    def table(axes: tuple[Axis, ...]) -> Pointer:
        offsets = Pointer.on_stack("i64", _MOST_ROWS)
        fill_table(isa, offsets, row, rows, axes)
        return offsets

    first, second = product.left.moved(isa, item), product.right.moved(isa, item, column)
    scale_rows = first.scales and table(product.where.scales)
    left = Left(first.words, first.scales, scale_rows, table(product.where.words), product.steps)
    right, places = Right(second.words, second.scales, second.apart), table(product.where.result)
    result = product.result + split * product.size + item * product.rows * product.columns + column
    first_block = smaller(split * in_split, block_count)
    own = smaller(block_count - first_block, in_split)
    # With no blocks, one empty sum still writes its zeros.
    for start, _ in pieces(own + own.equals(0).to(own.element), at_once):
        target = Target(result, places, is_added | start)
        part = blocks + (first_block + start) * len(Block._fields)
        multiply(isa, left, right, part, smaller(own - start, at_once), rows, columns, target)


# The tables of a packed matrix.


def rows_of(isa: InstructionSet, packed: Packed, rows: int) -> tuple[Axis, ...]:
    if packed.in_panels:
        return Axis(rows, packed.apart), Axis(isa.panel, 1)
    return Axis(1, 0), Axis(rows, packed.apart)


def steps_of(plan: Plan, packed: Packed, depth: int) -> Any:
    stride = plan.instructions.panel if packed.in_panels else 1
    return plan.table(range(0, ceil_div(min(depth, packed.block), 2) * stride, stride))


def blocks_of(isa: InstructionSet, left: Packed, right: Packed, depth: int) -> list[Block]:
    stride, blocks = isa.panel if left.in_panels else 1, []
    for number, start in enumerate(range(0, depth, right.block)):
        step, steps = start // 2, ceil_div(min(depth - start, right.block), 2)
        scales = number * left.scales_apart, number * right.scales_apart
        blocks.append(Block(step * stride, scales[0], step * isa.panel, scales[1], 0, steps))
    return blocks
