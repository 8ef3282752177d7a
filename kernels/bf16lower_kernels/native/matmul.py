"""A matmul of any layout, from f32 or bf16 operands."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from bf16lower_kernels.native import tasks
from bf16lower_kernels.native.instructions import InstructionSet
from bf16lower_kernels.native.language import ceil_div
from bf16lower_kernels.native.operands import (
    Axis,
    Matrix,
    Packed,
    Stack,
    plan_balance,
    plan_packing,
)
from bf16lower_kernels.native.plan import DTYPES, Plan

Axes = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]  # Batch, free and contracted.


def matmul(
    left: jax.Array,
    right: jax.Array,
    addend: jax.Array | None = None,
    *,
    axes: tuple[Axes, Axes],
    weights: int | None,
    dtype: str,
    instructions: InstructionSet,
) -> jax.Array:
    """As `dot_general`, with the result added to an f32 `addend` if there is one.

    If one operand holds `weights`, then no row of the other affects another's result.
    """
    arrays = left, right
    (batch, rows, depth), (_, columns, _) = (
        [[array.shape[axis] for axis in group] for group in groups]
        for array, groups in zip(arrays, axes, strict=True)
    )
    shape = (*batch, *rows, *columns)
    count, m, k, n = map(math.prod, (batch, rows, depth, columns))
    if not count * m * k * n:
        return jnp.zeros(shape, DTYPES[dtype]) if addend is None else addend
    plan, steps = Plan("matmul", instructions, count * m * k * n), ceil_div(k, 2)
    stacks = [_stack(plan, *each) for each in zip(arrays, axes, strict=True)]
    is_wide = addend is not None or tasks.needs_f32_result(steps)
    result = plan.result(
        "f32" if is_wide else dtype, shape, None if addend is None else plan.operand(addend)
    )
    for isa in plan.attempts():
        factors = plan_balance(plan, stacks if weights is None else [stacks[weights]])
        first, second = (
            _packed(plan, stack, side, factors[side != (weights or 0)])
            for side, stack in enumerate(stacks)
        )
        one = Axis(1, 0)
        where = tasks.Rows(tasks.rows_of(isa, first, m), (one, Axis(m, 1)), (one, Axis(m, n)))
        product = tasks.Product(
            first, second, tasks.steps_of(plan, first, k), where, m, n, result, count
        )
        blocks = tasks.blocks_of(isa, first, second, k)
        tasks.plan_product(plan, product, blocks, may_split=True, is_added=addend is not None)
    return plan.call()[0].astype(DTYPES[dtype])


def _packed(plan: Plan, stack: Stack, side: int, factors: object) -> Packed:
    matrix, (outer, inner) = stack.matrix, stack.items
    if (
        side == 0
        and outer.size == 1
        and (ready := Packed.in_place(plan.instructions, matrix, inner.stride))
    ):
        return ready
    packed = Packed.scratch_for(plan, f"operand {side}", matrix, side == 1, count=stack.length)
    plan_packing(plan, stack, factors, matrix.depth, packed)
    return packed


def _stack(plan: Plan, array: jax.Array, axes: Axes) -> Stack:
    """Only axes in an order that no strides describe are transposed first."""
    batch, free, contracted = (_merged(array.shape, group) for group in axes)
    (rows, *more_rows), (depth, *more_depth) = free or [Axis(1, 1)], contracted or [Axis(1, 1)]
    if len(batch) > 2 or more_rows or more_depth or 1 not in (rows.stride, depth.stride):
        is_along = array.ndim - 1 not in axes[1]
        order = [*axes[0], *(axes[1] + axes[2] if is_along else axes[2] + axes[1])]
        moved = tuple(tuple(map(order.index, group)) for group in axes)
        return _stack(plan, array.transpose(order), moved)  # type: ignore[arg-type]
    is_along = depth.stride == 1 and (depth.size > 1 or rows.stride > 1)
    stride = rows.stride if is_along else depth.stride
    matrix = Matrix(plan.operand(array), rows.size, depth.size, stride, is_along)
    return Stack(matrix, (*[Axis(1, 0)] * (2 - len(batch)), *batch))


def _merged(shape: Sequence[int], axes: Sequence[int]) -> list[Axis]:
    """With neighbours in memory as one, and without axes of size 1."""
    merged: list[Axis] = []
    for axis in (axis for axis in axes if shape[axis] > 1):
        size, stride = shape[axis], math.prod(shape[axis + 1 :])
        if merged and merged[-1].stride == size * stride:
            size *= merged.pop().size
        merged.append(Axis(size, stride))
    return merged
