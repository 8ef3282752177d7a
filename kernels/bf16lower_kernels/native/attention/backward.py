"""The backward pass. A task has some of the keys, and so a share of the queries' gradient."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax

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
    F32,
    Int,
    Pointer,
    Value,
    Variable,
    ceil_div,
    constant,
    fma,
    larger,
    loop,
    unravel,
    vectors,
    when,
    where,
)
from bf16lower_kernels.native.operands import Matrix, pack

_SAMPLED_KEYS = 64


class Gradients(NamedTuple):
    q: Heads  # Stacked, one for each part.
    k: Heads
    v: Heads
    bias: Any
    q_size: Int


def backward(settings: Settings, saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    *arrays, out, statistics = saved
    q, k, _, _, bias = arrays
    is_biased = bias is not None and bias.dtype != bool and settings.has_bias_gradient
    # All that add to one bias's gradient are in one task, so they add in one order.
    shared = (len(q) // len(bias), k.shape[2] if bias.shape[1] == 1 else 1) if is_biased else (1, 1)
    call = Call("attention_gradient", settings, arrays, shared)
    plan, dtype, parts = call.plan, call.qkv[0].data.dtype, call.parts
    given = call.heads(out), call.heads(cotangent), plan.operand(statistics)
    dq = call.result(dtype if parts == 1 else "f32", (parts, *q.shape))
    dk, dv = (call.result(dtype, k.shape) for _ in range(2))
    dbias = plan.result("f32", (*bias.shape[:2], call.keys, call.queries)) if is_biased else None
    sums = [call.own(name, call.keys * call.size) for name in ("dk", "dv")]
    sums += [call.own("dq", ceil_div(call.queries, TILE) * turned_size(call.size))]
    tiles = (
        call.own("weights", TILE * TILE),
        call.own("slopes", TILE * TILE),
        call.own("means", call.queries),
        call.own("leftovers", call.queries),
        call.own("centre", call.size),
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
    (q, k, v), (out, cotangent, statistics) = qkv, given
    weights, slopes, means, leftovers, centre = tiles
    (scoring, sloping, to_q, to_k, to_v), (dk, dv, dq) = pairings, sums
    size, in_group, tile_size = q.size, q.heads // k.heads, turned_size(q.size)
    sequences, groups, part = unravel(task, k.heads // shared[1], parts)
    for number in loop(shared[0] * shared[1]):
        sequence, group = unravel(number, shared[1])
        sequence, group = sequences * shared[0] + sequence, groups * shared[1] + group
        scoring.pack_whole(isa, k.of(sequence, group), scoring.left, flag)
        sloping.pack_whole(isa, v.of(sequence, group), sloping.left, flag)
        to_q.pack_whole(isa, k.of(sequence, group).turned, to_q.left, flag)
        _find_centre(isa, k.of(sequence, group), centre)
        for each in (dk, dv):
            packing.fill(isa, each, k.length * size, 0)
        for head in loop(group * in_group, (group + 1) * in_group):
            masks = all_masks.of(sequence, head)
            saved = statistics + (sequence * q.heads + head) * 2 * q.length
            for array, across, along in ((q, scoring, to_k), (cotangent, sloping, to_v)):
                pack(isa, array.of(sequence, head), across.factors, across.right, flag)
                along.pack_whole(isa, array.of(sequence, head).turned, along.right, flag)
            _row_products(isa, out.of(sequence, head), cotangent.of(sequence, head), means)
            packing.fill(isa, dq, ceil_div(q.length, TILE) * tile_size, 0)
            packing.fill(isa, leftovers, q.length, 0)
            dbias = gradients.bias and gradients.bias + masks.bias_offset(sequence, head)
            for keys in tiles_of(k.length, part, parts):
                for queries in tiles_of(q.length):
                    with when(masks.any_seen(isa, keys, queries)):
                        for pairing, tile in ((scoring, weights), (sloping, slopes)):
                            right = pairing.right.moved(isa, row=queries.start)
                            multiply_features(isa, pairing, right, keys, queries, size, tile)
                        _differentiate(isa, masks, keys, queries, saved, tiles, dbias)
                        target = dq + queries.number * tile_size
                        add_by_keys(isa, to_q, slopes, keys, queries, size, target, flag)
                        _add_by_queries(isa, to_k, slopes, keys, queries, size, dk, flag)
                        _add_by_queries(isa, to_v, weights, keys, queries, size, dv, flag)
            for queries in tiles_of(q.length):
                share = gradients.q.of(sequence, head).moved(part * gradients.q_size)
                tile = dq + queries.number * tile_size
                _take_out_centre(isa, tile, queries, leftovers, centre, size)
                store_turned(isa, tile, queries, share)
        for keys in tiles_of(k.length, part, parts):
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
    right = pairing.right.moved(isa, block=queries.number)
    sizes = keys.length, queries.length, size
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
    (weights, slopes, means, leftovers, _), lanes = tiles, isa.panel
    for at, count in vectors(queries.length, lanes):
        query = queries.start + at
        top, inverse, mean = (
            (each + query).load(lanes, count) for each in (saved, saved + masks.queries, means)
        )
        total = Variable((leftovers + query).load(lanes, count))
        for key in loop(keys.length):
            weight, slope = weights + key * TILE + at, slopes + key * TILE + at
            logits = masks.logits(weight.load(lanes), keys.start + key, query, count)
            weight.store(share := exp(logits - top) * inverse)
            of_logits = share * (slope.load(lanes) - mean)
            slope.store(of_scores := of_logits * masks.scale)
            total.value += of_scores
            if dbias:
                place = dbias + (keys.start + key) * masks.queries + query
                place.store(place.load(lanes, count) + of_logits, count)
        (leftovers + query).store(total.value, count)


# A query's slopes add up to zero, but for what the output's rounding leaves over. That would be
# multiplied by whatever the keys have in common, such as a bias, so its share is taken out again.


@routine
def _find_centre(isa: InstructionSet, keys: Matrix, centre: Pointer) -> None:
    """The mean of a sample, without keys that are far longer than most: padding may be anything."""
    step = ceil_div(keys.rows, _SAMPLED_KEYS)
    sample, lengths = ceil_div(keys.rows, step), Pointer.on_stack("f32", _SAMPLED_KEYS)
    inverses, taken = Variable(0.0), Variable(0.0)
    for key in loop(sample):
        _, lengths[key] = packing.measure_row(isa, keys.data + key * step * keys.stride, keys.depth)
        inverses.value += where(lengths[key] > 0, 1 / lengths[key], 0.0)
    packing.fill(isa, centre, keys.depth, 0)
    for key in loop(sample):
        with when((lengths[key] > 0) & (lengths[key] * inverses.value < 4 * sample.to(F32))):
            taken.value += 1
            for at, count in vectors(keys.depth, isa.panel):
                x = (keys.data + key * step * keys.stride + at).load(isa.panel, count)
                (centre + at).store(x + (centre + at).load(isa.panel, count), count)
    for at in loop(keys.depth):
        centre[at] /= larger(taken.value, 1)


def _take_out_centre(
    isa: InstructionSet,
    tile: Pointer,
    queries: Tile,
    leftovers: Pointer,
    centre: Pointer,
    size: Value,
) -> None:
    for at, count in vectors(queries.length, isa.panel):
        leftover = -(leftovers + queries.start + at).load(isa.panel, count)
        for feature in loop(size):
            place = tile + feature * TILE + at
            place.store(fma(leftover, centre[feature], place.load(isa.panel)))
