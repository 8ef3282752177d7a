"""The forward pass. It saves each query's largest logit, and the inverse of its sum of weights."""

from __future__ import annotations

import math
from typing import Any

import jax
import numpy as np

from bf16lower_kernels.native import packing
from bf16lower_kernels.native.attention.masks import TILE, Masks, Tile, tiles_of
from bf16lower_kernels.native.attention.tiles import (
    Call,
    Heads,
    Pairing,
    Settings,
    add_by_keys,
    multiply_features,
    store_turned,
    turned_size,
)
from bf16lower_kernels.native.compiling import routine
from bf16lower_kernels.native.functions import exp
from bf16lower_kernels.native.instructions import InstructionSet
from bf16lower_kernels.native.language import (
    Pointer,
    Value,
    Variable,
    constant,
    fma,
    larger,
    loop,
    unravel,
    vectors,
    when,
    where,
)
from bf16lower_kernels.native.operands import find_maxima, pack

_LOWEST = float(np.finfo(np.float32).min)


def forward(settings: Settings, *arrays: Any) -> tuple[jax.Array, jax.Array]:
    call, q = Call("attention", settings, arrays), arrays[0]
    out = call.result(call.qkv[0].data.dtype, q.shape)
    statistics = call.plan.result("f32", (len(q), q.shape[2], 2, call.queries))
    tiles = (
        call.own("scores", TILE * TILE),
        call.own("sums", turned_size(call.size)),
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
        for queries in tiles_of(q.length, part, parts):
            rows = q.of(sequence, head).part(queries.start, queries.length, 0, q.size)
            pack(isa, rows, scoring.factors, scoring.right, flag)
            packing.fill(isa, sums, q.size * TILE, 0)
            packing.fill(isa, totals, TILE, 0)
            packing.fill(isa, tops, TILE, int(np.float32(_LOWEST).view(np.int32)))
            for keys in tiles_of(k.length):
                with when(masks.any_seen(isa, keys, queries) | ~is_finite):
                    multiply_features(isa, scoring, scoring.right, keys, queries, q.size, scores)
                    _weigh(isa, masks, keys, queries, scores, tops, totals, sums, q.size)
                    add_by_keys(isa, mixing, scores, keys, queries, q.size, sums, flag)
            saved = statistics + (sequence * q.heads + head) * 2 * q.length + queries.start
            for at, count in vectors(queries.length, isa.lanes):
                total = (totals + at).load(isa.lanes)
                inverse = where(total.equals(0), 0.0, 1 / total)
                _rescale(sums + at, q.size, inverse)
                (saved + at).store((tops + at).load(isa.lanes), count)
                (saved + q.length + at).store(inverse, count)
            store_turned(isa, sums, queries, out.of(sequence, head))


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
        with when(factor.differs(1).any()):
            _rescale(sums + at, size, factor)
