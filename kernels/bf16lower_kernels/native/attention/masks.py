"""Which scores of a tile are seen, and what is added to them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from bf16lower_kernels.attention.masking import ABSORBING
from bf16lower_kernels.native.instructions import InstructionSet
from bf16lower_kernels.native.language import (
    F32,
    I32,
    I64,
    Int,
    Value,
    Variable,
    as_long_as,
    ceil_div,
    constant,
    lane_numbers,
    loop,
    smaller,
    vectors,
    where,
)

TILE = 64  # Queries, and keys.


class Tile(NamedTuple):
    number: Value
    start: Value
    length: Value


def tiles_of(length: Value, part: Int = 0, parts: Int = 1) -> Iterator[Tile]:
    """Parts take turns, so that each has as much of a causal triangle."""
    for number in loop(part, ceil_div(length, TILE), parts):
        yield Tile(number, number * TILE, smaller(length - number * TILE, TILE))


class Masks(NamedTuple):
    """What hides a score, or is added to it. The bias or mask is [batch, heads, keys, queries]."""

    scale_bits: Int
    window: Int  # 0 for none.
    queries: Int
    keys: Int
    segments: tuple[Any, Any] | None
    bias: Any
    bias_strides: tuple[Int, Int]  # 0 along an axis that it is repeated on.

    def of(self, sequence: Value, head: Value) -> Masks:
        ids = self.segments and (
            self.segments[0] + sequence * self.queries,
            self.segments[1] + sequence * self.keys,
        )
        return self._replace(
            segments=ids, bias=self.bias and self.bias + self.bias_offset(sequence, head)
        )

    def bias_offset(self, sequence: Value, head: Value) -> Value:
        return sequence * self.bias_strides[0] + head * self.bias_strides[1]

    @property
    def scale(self) -> Value:
        return self.scale_bits.to(I32).bits_as(F32)  # type: ignore[no-any-return]

    def logits(self, scores: Value, key: Value, query: Value, count: Value | None) -> Value:
        lanes, is_causal = scores.lanes, self.window > 0
        apart = lane_numbers(lanes) + where(is_causal, query - key, 0).to(I32)
        is_seen = (apart ^ -(2**31)) < where(is_causal, self.window - 2**31, 0).to(I32)  # Unsigned.
        if self.segments:
            is_seen &= (self.segments[0] + query).load(lanes, count).equals(self.segments[1][key])
        logits = scores * self.scale
        if self.bias:
            given = (self.bias + key * self.queries + query).load(lanes, count)
            is_seen, logits = (
                (is_seen, logits + given) if given.is_float else (is_seen & given, logits)
            )
        return where(is_seen, logits, -math.inf)

    def any_seen(self, isa: InstructionSet, keys: Tile, queries: Tile) -> Value:
        last_apart = queries.start + queries.length - 1 - keys.start
        is_near = (last_apart >= 0) & (queries.start - (keys.start + keys.length - 1) < self.window)
        is_near |= self.window.equals(0)
        if not (self.segments or self.bias):
            return is_near
        key, seen, zeros = Variable(0), Variable(0), constant(0.0, lanes=isa.lanes)
        with as_long_as(lambda: is_near & (key.value < keys.length) & seen.value.equals(0)):
            for at, count in vectors(queries.length, isa.lanes):
                logits = self.logits(zeros, keys.start + key.value, queries.start + at, count)
                seen.value |= (~(logits < ABSORBING)).any().to(I64)
            key.value += 1
        return seen.value > 0
