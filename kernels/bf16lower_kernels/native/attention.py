"""Flash attention, forward and backward, with an f32 softmax between products of tiles.

A tile's scores are [keys, queries], so a query has a lane to itself and no sum crosses lanes. A task
packs one head's arrays into its thread's own scratch space, where they stay in the cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bf16lower_kernels.attention.masking import ABSORBING
from bf16lower_kernels.attention.plain import Segments
from bf16lower_kernels.native import packing, tasks
from bf16lower_kernels.native.compiling import routine
from bf16lower_kernels.native.functions import exp
from bf16lower_kernels.native.instructions import InstructionSet
from bf16lower_kernels.native.language import (
    F32,
    I32,
    I64,
    Int,
    Pointer,
    Value,
    Variable,
    as_long_as,
    ceil_div,
    constant,
    fma,
    lane_numbers,
    larger,
    loop,
    smaller,
    unravel,
    vectors,
    when,
    where,
)
from bf16lower_kernels.native.operands import Matrix, Packed, find_maxima, pack
from bf16lower_kernels.native.plan import Plan
from bf16lower_kernels.native.product import Block, Left, Right, Target, multiply

TILE = 64  # Queries, and keys.
_FEWEST_TASKS, _SHORTEST_PART = 16, 1024
_LOWEST = float(np.finfo(np.float32).min)


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scale: float,
    window: int | None,
    segments: Segments | None = None,
    mask: jax.Array | None = None,
    bias: jax.Array | None = None,
    *,
    instructions: InstructionSet,
    has_bias_gradient: bool = True,
) -> jax.Array:
    """As `plain.attend`."""
    settings = _Settings(scale, window or 0, instructions, has_bias_gradient)
    return _attend(settings, q, k, v, segments, bias if mask is None else mask)  # type: ignore[no-any-return]


class _Settings(NamedTuple):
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
                seen.value |= (~(logits < ABSORBING)).reduced(Value.__or__).to(I64)
            key.value += 1
        return seen.value > 0


class Tile(NamedTuple):
    number: Value
    start: Value
    length: Value


def _tiles(length: Value, part: Int = 0, parts: Int = 1) -> Iterator[Tile]:
    """Parts take turns, so that each has as much of a causal triangle."""
    for number in loop(part, ceil_div(length, TILE), parts):
        yield Tile(number, number * TILE, smaller(length - number * TILE, TILE))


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
        factors = [
            plan.scratch(f"{name} factors {n}", "f32", depth, True) if isa.is_int16 else None
            for n in (0, 1)
        ]
        numbers = np.arange(min(left.rows, packing.LONGEST_BLOCK))
        outer, inner = tasks.rows_of(isa, first, left.rows)
        rows = numbers // inner.size * outer.stride + numbers % inner.size * inner.stride
        tables = plan.table(rows), tasks.steps_of(plan, first, left.depth), plan.table(numbers)
        return cls(first, second, *factors, *tables, plan.table(numbers * stride))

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


class _Call:
    """What the plans of both passes begin with. `shared` heads of sequences make one task."""

    def __init__(
        self, name: str, settings: _Settings, arrays: Any, shared: tuple[int, int] = (1, 1)
    ) -> None:
        q, k, v, segments, bias = arrays
        (batch, self.queries, _, self.size), (_, self.keys, groups, _) = q.shape, k.shape
        self.units = batch // shared[0] * (groups // shared[1])
        shortest = min(self.queries, self.keys)
        self.parts = max(1, min(_FEWEST_TASKS // self.units, shortest // _SHORTEST_PART))
        work, self.tasks = 2 * q.size * self.keys, self.units * self.parts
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

    @property
    def turned_size(self) -> int:
        """Of a tile of [size, queries], which `transpose` reads in whole squares."""
        return int(ceil_div(self.size, TILE) * TILE * TILE)


def _scores(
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


def _add_by_keys(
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


def _store_turned(isa: InstructionSet, tile: Pointer, queries: Tile, target: Matrix) -> None:
    start = target.data + queries.start * target.stride
    packing.transpose(isa, tile, TILE, target.depth, queries.length, start, target.stride)


# The forward pass. It saves each query's largest logit, and the inverse of its sum of weights.


def _forward(settings: _Settings, *arrays: Any) -> tuple[jax.Array, jax.Array]:
    call, q = _Call("attention", settings, arrays), arrays[0]
    out = call.result(call.qkv[0].data.dtype, q.shape)
    statistics = call.plan.result("f32", (len(q), q.shape[2], 2, call.queries))
    tiles = (
        call.own("scores", TILE * TILE),
        call.own("sums", call.turned_size),
        call.own("sizes", call.size),
    )
    for _ in call.plan.attempts():
        pairings = call.by_features("scores", TILE), call.by_keys("values")
        arguments = call.qkv, call.masks, out, statistics, pairings, tiles, call.plan.flag
        call.plan.loop(_forward_part, call.tasks, call.parts, *arguments)
    return tuple(call.plan.call())  # type: ignore[return-value]


def _forward_part(
    isa: InstructionSet,
    task: Value,
    parts: Value,
    qkv: tuple[Heads, ...],
    all_masks: Masks,
    out: Heads,
    statistics: Pointer,
    pairings: tuple[Pairing, Pairing],
    tiles: tuple[Pointer, ...],
    flag: Pointer,
) -> None:
    (q, k, v), (scoring, mixing), (scores, sums, sizes) = qkv, pairings, tiles
    sequence, group, part = unravel(task, k.heads, parts)
    scoring.pack_whole(isa, k.of(sequence, group), scoring.left, flag)
    mixing.pack_whole(isa, v.of(sequence, group).turned, mixing.left, flag)
    find_maxima(isa, v.of(sequence, group), sizes)  # A weight of zero does not hide a NaN.
    is_finite = packing.measure_row(isa, sizes, v.size)[0] < math.inf
    tops, totals = (Pointer.on_stack("f32", TILE) for _ in range(2))
    in_group = q.heads // k.heads
    for head in loop(group * in_group, (group + 1) * in_group):
        masks = all_masks.of(sequence, head)
        for queries in _tiles(q.length, part, parts):
            rows = q.of(sequence, head).part(queries.start, queries.length, 0, q.size)
            pack(isa, rows, scoring.factors, scoring.right, flag)
            packing.fill(isa, sums, q.size * TILE, 0)
            packing.fill(isa, totals, TILE, 0)
            packing.fill(isa, tops, TILE, int(np.float32(_LOWEST).view(np.int32)))
            for keys in _tiles(k.length):
                with when(masks.any_seen(isa, keys, queries) | ~is_finite):
                    _scores(isa, scoring, scoring.right, keys, queries, q.size, scores)
                    _weigh(isa, masks, keys, queries, scores, tops, totals, sums, q.size)
                    _add_by_keys(isa, mixing, scores, keys, queries, q.size, sums, flag)
            saved = statistics + (sequence * q.heads + head) * 2 * q.length + queries.start
            for at, count in vectors(queries.length, isa.lanes):
                total = (totals + at).load(isa.lanes)
                inverse = where(total.equals(0), 0.0, 1 / total)
                _rescale(sums + at, q.size, inverse)
                (saved + at).store((tops + at).load(isa.lanes), count)
                (saved + q.length + at).store(inverse, count)
            _store_turned(isa, sums, queries, out.of(sequence, head))


def _rescale(sums: Pointer, size: Value, factor: Value) -> None:
    for row in loop(size):
        (sums + row * TILE).store((sums + row * TILE).load(factor.lanes) * factor)


@routine
def _weigh(
    isa: InstructionSet,
    masks: Masks,
    keys: Tile,
    queries: Tile,
    scores: Pointer,
    tops: Pointer,
    totals: Pointer,
    sums: Pointer,
    size: Value,
) -> None:
    """Turn scores into weights, and bring the sums so far to the new largest logits."""
    lanes = isa.panel
    for at, count in vectors(queries.length, lanes):
        earlier = (tops + at).load(lanes)
        top, total = Variable(earlier), Variable(constant(0.0, lanes=lanes))
        for key in loop(keys.length):
            place = scores + key * TILE + at
            logits = masks.logits(place.load(lanes), keys.start + key, queries.start + at, count)
            place.store(logits)
            top.value = larger(logits, top.value)
        for key in loop(keys.length):
            place = scores + key * TILE + at
            place.store(weights := exp(place.load(lanes) - top.value))
            total.value += weights
        factor = exp(earlier - top.value)
        (tops + at).store(top.value)
        (totals + at).store(fma((totals + at).load(lanes), factor, total.value))
        with when(factor.differs(1).reduced(Value.__or__)):
            _rescale(sums + at, size, factor)


# The backward pass. A part has some of the keys, and so a share of the queries' gradient.


class Gradients(NamedTuple):
    q: Heads  # Stacked, one for each part.
    k: Heads
    v: Heads
    bias: Any
    q_size: Int


def _backward(settings: _Settings, saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    *arrays, out, statistics = saved
    q, k, _, _, bias = arrays
    is_biased = bias is not None and bias.dtype != bool and settings.has_bias_gradient
    # All that add to one bias's gradient are in one task, so they add in one order.
    shared = (len(q) // len(bias), k.shape[2] if bias.shape[1] == 1 else 1) if is_biased else (1, 1)
    call = _Call("attention_gradient", settings, arrays, shared)
    plan, dtype, parts = call.plan, call.qkv[0].data.dtype, call.parts
    given = call.heads(out), call.heads(cotangent), plan.operand(statistics)
    dq = call.result(dtype if parts == 1 else "f32", (parts, *q.shape))
    dk, dv = (call.result(dtype, k.shape) for _ in range(2))
    dbias = plan.result("f32", (*bias.shape[:2], call.keys, call.queries)) if is_biased else None
    sums = [call.own(name, call.keys * call.size) for name in ("dk", "dv")]
    sums += [call.own("dq", ceil_div(call.queries, TILE) * call.turned_size)]
    tiles = (
        call.own("weights", TILE * TILE),
        call.own("slopes", TILE * TILE),
        call.own("means", call.queries),
    )
    for _ in plan.attempts():
        pairings = [call.by_features(name, call.queries) for name in ("scores", "slopes")]
        pairings += call.by_keys("dq"), call.by_queries("dk"), call.by_queries("dv")
        if is_biased:
            size = call.keys * call.queries
            plan.loop(_clear, math.prod(bias.shape[:2]), dbias, size)
        arguments = given, Gradients(dq, dk, dv, dbias, q.size), pairings, sums, tiles, plan.flag
        plan.loop(_backward_part, call.tasks, parts, shared, call.qkv, call.masks, *arguments)
    shares, *others = plan.call()
    to_bias = others.pop().swapaxes(2, 3).astype(bias.dtype) if is_biased else None
    return (shares[0] if parts == 1 else shares.sum(0).astype(q.dtype)), *others, None, to_bias


def _clear(isa: InstructionSet, task: Value, data: Pointer, size: Value) -> None:
    packing.fill(isa, data + task * size, size, 0)


def _backward_part(
    isa: InstructionSet,
    task: Value,
    parts: Value,
    shared: tuple[Value, Value],
    qkv: tuple[Heads, ...],
    all_masks: Masks,
    given: tuple[Heads, Heads, Pointer],
    gradients: Gradients,
    pairings: list[Pairing],
    sums: list[Pointer],
    tiles: tuple[Pointer, ...],
    flag: Pointer,
) -> None:
    (q, k, v), (out, cotangent, statistics), (weights, slopes, means) = qkv, given, tiles
    (scoring, sloping, to_q, to_k, to_v), (dk, dv, dq) = pairings, sums
    size, in_group, turned_size = q.size, q.heads // k.heads, ceil_div(q.size, TILE) * TILE * TILE
    sequences, groups, part = unravel(task, k.heads // shared[1], parts)
    for number in loop(shared[0] * shared[1]):
        sequence, group = unravel(number, shared[1])
        sequence, group = sequences * shared[0] + sequence, groups * shared[1] + group
        scoring.pack_whole(isa, k.of(sequence, group), scoring.left, flag)
        sloping.pack_whole(isa, v.of(sequence, group), sloping.left, flag)
        to_q.pack_whole(isa, k.of(sequence, group).turned, to_q.left, flag)
        for each in (dk, dv):
            packing.fill(isa, each, k.length * size, 0)
        for head in loop(group * in_group, (group + 1) * in_group):
            masks, saved = (
                all_masks.of(sequence, head),
                statistics + (sequence * q.heads + head) * 2 * q.length,
            )
            for array, across, along in ((q, scoring, to_k), (cotangent, sloping, to_v)):
                pack(isa, array.of(sequence, head), across.factors, across.right, flag)
                along.pack_whole(isa, array.of(sequence, head).turned, along.right, flag)
            _row_products(isa, out.of(sequence, head), cotangent.of(sequence, head), means)
            packing.fill(isa, dq, ceil_div(q.length, TILE) * turned_size, 0)
            dbias = gradients.bias and gradients.bias + masks.bias_offset(sequence, head)
            for keys in _tiles(k.length, part, parts):
                for queries in _tiles(q.length):
                    with when(masks.any_seen(isa, keys, queries)):
                        for pairing, tile in ((scoring, weights), (sloping, slopes)):
                            right = pairing.right.moved(isa, row=queries.start)
                            _scores(isa, pairing, right, keys, queries, size, tile)
                        _differentiate(isa, masks, keys, queries, saved, tiles, dbias)
                        target = dq + queries.number * turned_size
                        _add_by_keys(isa, to_q, slopes, keys, queries, size, target, flag)
                        _add_by_queries(isa, to_k, slopes, keys, queries, size, dk, flag)
                        _add_by_queries(isa, to_v, weights, keys, queries, size, dv, flag)
            for queries in _tiles(q.length):
                share = gradients.q.of(sequence, head).moved(part * gradients.q_size)
                _store_turned(isa, dq + queries.number * turned_size, queries, share)
        for keys in _tiles(k.length, part, parts):
            for total, target in ((dk, gradients.k), (dv, gradients.v)):
                rows = target.of(sequence, group).part(keys.start, keys.length, 0, size)
                _store_rows(isa, total + keys.start * size, rows)


def _add_by_queries(
    isa: InstructionSet,
    pairing: Pairing,
    tile: Pointer,
    keys: Tile,
    queries: Tile,
    size: Value,
    target: Pointer,
    flag: Pointer,
) -> None:
    factors = pairing.factors and pairing.factors + queries.start
    pack(isa, Matrix(tile, keys.length, queries.length, TILE, True), factors, pairing.left, flag)
    right, sizes = (
        pairing.right.moved(isa, block=queries.number),
        (keys.length, queries.length, size),
    )
    pairing.multiply(isa, pairing.left, right, sizes, target + keys.start * size, 1)


@routine
def _row_products(isa: InstructionSet, one: Matrix, other: Matrix, products: Pointer) -> None:
    for row in loop(one.rows):
        total = Variable(constant(0.0, lanes=isa.lanes))
        for at, count in vectors(one.depth, isa.lanes):
            pair = (
                (each.data + row * each.stride + at).load(isa.lanes, count) for each in (one, other)
            )
            total.value = fma(*pair, total.value)
        products[row] = total.value.reduced(Value.__add__)


@routine
def _store_rows(isa: InstructionSet, source: Pointer, target: Matrix) -> None:
    for row in loop(target.rows):
        for at, count in vectors(target.depth, isa.panel):
            line = (source + row * target.depth + at).load(isa.panel, count)
            (target.data + row * target.stride + at).store(line, count)


@routine
def _differentiate(
    isa: InstructionSet,
    masks: Masks,
    keys: Tile,
    queries: Tile,
    saved: Pointer,
    tiles: tuple[Pointer, ...],
    dbias: Pointer | None,
) -> None:
    """Turn scores into weights, and the weights' gradient into that of the scores."""
    (weights, slopes, means), lanes = tiles, isa.panel
    for at, count in vectors(queries.length, lanes):
        query = queries.start + at
        top, inverse, mean = (
            (each + query).load(lanes, count) for each in (saved, saved + masks.queries, means)
        )
        for key in loop(keys.length):
            weight, slope = weights + key * TILE + at, slopes + key * TILE + at
            logits = masks.logits(weight.load(lanes), keys.start + key, query, count)
            weight.store(share := exp(logits - top) * inverse)
            of_logits = share * (slope.load(lanes) - mean)
            slope.store(of_logits * masks.scale)
            if dbias:
                place = dbias + (keys.start + key) * masks.queries + query
                place.store(place.load(lanes, count) + of_logits, count)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: _Settings, q: Any, k: Any, v: Any, segments: Any, bias: Any) -> jax.Array:
    return _forward(settings, q, k, v, segments, bias)[0]


def _attend_and_save(settings: _Settings, *arrays: Any) -> tuple[jax.Array, Any]:
    out, statistics = _forward(settings, *arrays)
    return out, (*arrays, out, statistics)


_attend.defvjp(_attend_and_save, _backward)
