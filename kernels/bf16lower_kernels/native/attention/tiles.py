"""What both passes share: a call's arrays, and the products of its tiles."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bf16lower_kernels.native import packing, tasks
from bf16lower_kernels.native.attention.masks import TILE, Masks, Tile
from bf16lower_kernels.native.instructions import InstructionSet
from bf16lower_kernels.native.language import (
    Int,
    Pointer,
    Value,
    ceil_div,
)
from bf16lower_kernels.native.operands import Matrix, Packed, find_maxima, pack
from bf16lower_kernels.native.plan import Plan
from bf16lower_kernels.native.product import Block, Left, Right, Target, multiply

_FEWEST_TASKS, _SHORTEST_PART = 16, 1024


class Settings(NamedTuple):
    scale: float
    window: int
    instructions: InstructionSet
    has_bias_gradient: bool


class Heads(NamedTuple):
    """An array of [batch, length, heads, size]."""

    data: Any
    length: Int
    heads: Int
    size: Int

    def of(self, sequence: Int, head: Int) -> Matrix:
        start = (sequence * self.length * self.heads + head) * self.size
        return Matrix(self.data + start, self.length, self.size, self.heads * self.size, True)


class Pairing(NamedTuple):
    """The two operands of one of the products, and its tables.

    One is a head's whole array, which is evened out. The other then takes `factors`.
    """

    left: Packed
    right: Packed
    own_factors: Any
    factors: Any
    left_rows: Any
    left_steps: Any
    numbers: Any
    target_rows: Any

    @classmethod
    def plan(
        cls, plan: Plan, name: str, left: Matrix, right: Matrix, block: int, stride: int
    ) -> Pairing:
        """`stride` is that of the result's rows."""
        isa, depth = plan.instructions, max(left.depth, right.depth)
        first, second = (
            Packed.scratch_for(
                plan, f"{name} {side}", matrix, side == 1, block, for_each_thread=True
            )
            for side, matrix in enumerate((left, right))
        )
        own, others = [
            plan.scratch(f"{name} factors {n}", "f32", depth, True) if isa.is_int16 else None
            for n in (0, 1)
        ]
        numbers = np.arange(min(left.rows, packing.LONGEST_BLOCK))
        outer, inner = tasks.rows_of(isa, first, left.rows)
        rows = numbers // inner.size * outer.stride + numbers % inner.size * inner.stride
        tables = plan.table(rows), tasks.steps_of(plan, first, left.depth), plan.table(numbers)
        return cls(first, second, own, others, *tables, plan.table(numbers * stride))

    def multiply(
        self,
        isa: InstructionSet,
        left: Packed,
        right: Packed,
        sizes: tuple[Int, Int, Int],
        target: Pointer,
        is_added: int,
    ) -> None:
        """`sizes` are the rows, the depth and the columns."""
        block = Pointer.on_stack("i64", len(Block._fields))
        for slot, number in enumerate(Block(0, 0, 0, 0, 0, ceil_div(sizes[1], 2))):
            block[slot] = number
        first = Left(
            left.words, left.scales, left.scales and self.numbers, self.left_rows, self.left_steps
        )
        second, place = (
            Right(right.words, right.scales, right.apart),
            Target(target, self.target_rows, is_added),
        )
        multiply(isa, first, second, block, 1, sizes[0], sizes[2], place)

    def pack_whole(
        self, isa: InstructionSet, matrix: Matrix, packed: Packed, flag: Pointer
    ) -> None:
        if isa.is_int16:
            find_maxima(isa, matrix, self.own_factors)
            packing.balance(
                isa, matrix.depth, ((self.own_factors, 1),), (self.own_factors, self.factors)
            )
        pack(isa, matrix, self.own_factors, packed, flag)


class Call:
    """What the plans of both passes begin with. `shared` heads of sequences make one task."""

    def __init__(
        self, name: str, settings: Settings, arrays: Any, shared: tuple[int, int] = (1, 1)
    ) -> None:
        q, k, v, segments, bias = arrays
        (batch, self.queries, _, self.size), (_, self.keys, groups, _) = q.shape, k.shape
        units = batch // shared[0] * (groups // shared[1])
        shortest = min(self.queries, self.keys)
        self.parts = max(1, min(_FEWEST_TASKS // units, shortest // _SHORTEST_PART))
        work, self.tasks = 2 * q.size * self.keys, units * self.parts
        plan = self.plan = Plan(name, settings.instructions, work, self.tasks)
        self.qkv = tuple(map(self.heads, (q, k, v)))
        strides: Any = 0, 0
        if bias is not None:
            bias = jnp.broadcast_to(bias, (*bias.shape[:2], self.queries, self.keys))
            strides = tuple(math.prod(bias.shape[a + 1 :]) * (bias.shape[a] > 1) for a in (0, 1))
        ids = segments and tuple(
            plan.operand(jnp.broadcast_to(each, (batch, each.shape[1]))) for each in segments
        )
        turned = None if bias is None else plan.operand(bias.swapaxes(2, 3))
        scale_bits = int(np.float32(settings.scale).view(np.int32))
        self.masks = Masks(
            scale_bits, settings.window, self.queries, self.keys, ids, turned, strides
        )

    def heads(self, array: jax.Array) -> Heads:
        return Heads(self.plan.operand(array), *array.shape[1:])

    def result(self, dtype: str, shape: tuple[int, ...]) -> Heads:
        return Heads(self.plan.result(dtype, shape), *shape[-3:])

    def own(self, name: str, size: int) -> Any:
        return self.plan.scratch(name, "f32", size, for_each_thread=True)

    def by_features(self, name: str, queries: int) -> Pairing:
        """Keys or values, times so many queries or cotangents."""
        left, right = (Matrix(None, rows, self.size, 0, True) for rows in (self.keys, queries))
        return Pairing.plan(self.plan, name, left, right, packing.LONGEST_BLOCK, TILE)

    def by_keys(self, name: str) -> Pairing:
        """Keys or values, turned, times a tile."""
        left, right = (
            Matrix(None, self.size, self.keys, 0, False),
            Matrix(None, TILE, TILE, 0, False),
        )
        return Pairing.plan(self.plan, name, left, right, TILE, TILE)

    def by_queries(self, name: str) -> Pairing:
        """A tile, times queries or cotangents."""
        left, right = (
            Matrix(None, TILE, TILE, 0, True),
            Matrix(None, self.size, self.queries, 0, False),
        )
        return Pairing.plan(self.plan, name, left, right, TILE, self.size)


def turned_size(size: Int) -> Int:
    """Of a tile of [size, queries], which `transpose` reads in whole squares."""
    return ceil_div(size, TILE) * TILE * TILE


def multiply_features(
    isa: InstructionSet,
    pairing: Pairing,
    right: Packed,
    keys: Tile,
    queries: Tile,
    size: Value,
    tile: Pointer,
) -> None:
    left = pairing.left.moved(isa, row=keys.start)
    pairing.multiply(isa, left, right, (keys.length, size, queries.length), tile, 0)


def add_by_keys(
    isa: InstructionSet,
    pairing: Pairing,
    tile: Pointer,
    keys: Tile,
    queries: Tile,
    size: Value,
    target: Pointer,
    flag: Pointer,
) -> None:
    factors = pairing.factors and pairing.factors + keys.start
    pack(isa, Matrix(tile, queries.length, keys.length, TILE, False), factors, pairing.right, flag)
    left = pairing.left.moved(isa, block=keys.number)
    pairing.multiply(isa, left, pairing.right, (size, keys.length, queries.length), target, 1)


def store_turned(isa: InstructionSet, tile: Pointer, queries: Tile, target: Matrix) -> None:
    start = target.data + queries.start * target.stride
    packing.transpose(isa, tile, TILE, target.depth, queries.length, start, target.stride)
