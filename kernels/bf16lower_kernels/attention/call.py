"""What a fused kernel is to compute, and how a program's axes become the kernel's."""

import math
from typing import Literal, NamedTuple

import jax

from bf16lower_kernels.native.instructions import InstructionSet

Order = tuple[tuple[int, ...], ...]  # An array's axes that make each of a kernel's four.

# An array with the axes of the scores, and a size of 1 along those on which it does not vary.
Side = Literal[
    "open",  # Booleans for the queries or for the keys: where false, the scores are hidden,
    "shut",  # and where true.
    "query ids",  # A query sees the keys that have its id.
    "key ids",
    "offsets",  # What the softmax would get if all the scores were zero.
    "gate",  # Where the scores are added to that. Elsewhere a `select` has replaced them.
]
# A query that sees no key gives zeros, or the mean of the values. Where an added mask has
# absorbed its scores, JAX also differentiates that mean as if they were all zero.
FullyMaskedRow = Literal["zeros", "mean", "absorbed_by_bias"]


class FusedCall(NamedTuple):
    """A fused kernel's static arguments.

    Lengths are made of booleans, and segments of ids too. The other forms, of offsets and a gate.
    """

    kernel: str
    scale: float
    window: int | None  # A query sees this many keys, the last being its own. None for all keys.
    orders: tuple[Order, ...]  # Of the queries, keys and values: [batch, length, heads, size].
    scores: tuple[int, ...]  # Their shape,
    score_order: Order  # and their [batch, heads, queries, keys].
    form: Literal["", "lengths", "segments", "mask", "bias"] = ""  # What the kernel gets.
    sides: tuple[Side, ...] = ()
    fully_masked_row: FullyMaskedRow = "zeros"  # Offsets tell it row by row.
    has_bias_gradient: bool = False
    instructions: InstructionSet | None = None  # For our own kernel.


def arrange(x: jax.Array, order: Order) -> jax.Array:
    sizes = [math.prod(x.shape[axis] for axis in axes) for axes in order]
    return x.transpose(_flat(order, x.ndim)).reshape(sizes)


def restore(x: jax.Array, order: Order, shape: tuple[int, ...]) -> jax.Array:
    """The inverse of `arrange`."""
    axes = _flat(order, len(shape))
    turned = x.reshape([shape[axis] for axis in axes])
    return turned.transpose([axes.index(axis) for axis in range(len(axes))])


def summed(x: jax.Array, *, kept: tuple[int, ...], factor: float) -> list[jax.Array]:
    """Over all axes but `kept`, which it then has in that order."""
    others = [axis for axis in range(x.ndim) if axis not in kept]
    total = x.transpose(*kept, *others).sum(range(len(kept), x.ndim), dtype="float32")
    return [factor * total]


def _flat(order: Order, rank: int) -> list[int]:
    """An axis that `order` leaves out has a size of 1."""
    named = [axis for axes in order for axis in axes]
    return named + [axis for axis in range(rank) if axis not in named]
