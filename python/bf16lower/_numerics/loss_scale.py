"""Loss scaling, which keeps small gradients inside float16's range."""

import math
import numbers
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

Tree = TypeVar("Tree")

MIN_SCALE = 1.0
MAX_SCALE = 2.0**24


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, init=False, eq=False)
class DynamicLossScale:
    """A loss scale that shrinks when gradients overflow, and grows while they do not.

    It is a pytree: pass it into the step and return it, with the optimizer's state.

    Attributes:
        value: the scale, an f32 scalar from 1 to 2**24.
        finite_steps: how many steps have been finite since the scale last changed.
        period: after this many finite steps in a row, the scale grows.
        factor: what the scale is multiplied or divided by.
    """

    value: jax.Array
    finite_steps: jax.Array
    period: int
    factor: float

    def __init__(self, initial: float = 2.0**15, period: int = 2000, factor: float = 2.0) -> None:
        if not (_is_number(initial) and MIN_SCALE <= initial <= MAX_SCALE):
            raise ValueError(f"initial cannot be {initial!r}; pass a number from 1 to 2**24.")
        if not (_is_number(period) and 1 <= period < 2**31 and period == int(period)):
            raise ValueError(f"period cannot be {period!r}; pass a whole number from 1 to 2**31-1.")
        if not (_is_number(factor) and 1 < factor < math.inf):
            raise ValueError(f"factor cannot be {factor!r}; pass a finite number above 1.")
        self.__dict__.update(
            value=jnp.asarray(initial, jnp.float32),
            finite_steps=jnp.zeros((), jnp.int32),
            period=int(period),
            factor=float(factor),
        )

    def scale(self, tree: Tree) -> Tree:
        """Multiply the float leaves, usually just the loss. float16 leaves come back as f32."""
        return _map_floats(lambda leaf: leaf * self.value, tree)

    def unscale(self, tree: Tree) -> Tree:
        """Divide the float leaves, usually the gradients. float16 leaves come back as f32."""
        return _map_floats(lambda leaf: leaf / self.value, tree)

    def adjust(self, finite: ArrayLike) -> "DynamicLossScale":
        """The scale for the next step. Skipping an update that is not finite is up to you."""
        remedy = "pass all_finite(gradients)"
        if not isinstance(finite, jax.Array | np.ndarray | np.generic | numbers.Number):
            raise TypeError(f"adjust expects one boolean, not a {type(finite).__name__}; {remedy}.")
        finite = jnp.asarray(finite)
        if finite.shape or finite.dtype != bool:
            raise TypeError(
                f"adjust expects one boolean, not {finite.dtype} of shape {finite.shape}; {remedy}."
            )
        steps = jnp.where(finite, self.finite_steps + 1, 0)
        grows = steps >= self.period
        grown = jnp.where(grows, self.value * self.factor, self.value)
        value = jnp.clip(jnp.where(finite, grown, self.value / self.factor), MIN_SCALE, MAX_SCALE)
        return self.tree_unflatten((self.period, self.factor), (value, jnp.where(grows, 0, steps)))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, Any]], tuple[int, float]]:
        leaves = [(GetAttrKey(name), getattr(self, name)) for name in ("value", "finite_steps")]
        return leaves, (self.period, self.factor)

    @classmethod
    def tree_unflatten(cls, static: tuple[int, float], leaves: Iterable[Any]) -> "DynamicLossScale":
        # JAX also fills pytrees with shardings and placeholders, which __init__ would refuse.
        scale = object.__new__(cls)
        names = ("value", "finite_steps", "period", "factor")
        scale.__dict__.update(zip(names, (*leaves, *static), strict=True))
        return scale


def all_finite(tree: Any, axis_name: Hashable | None = None) -> jax.Array:
    """Whether no leaf holds a NaN or an infinity.

    Under `shard_map` or `vmap`, `axis_name` (a name, or a tuple of them) extends the question to
    every device of that axis, and they all get the same answer. Sharded arrays under `jit` need
    no name.
    """
    leaves = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree) if _is_float(leaf)]
    finite = jnp.stack(leaves).all() if leaves else jnp.asarray(True)
    if axis_name is None:
        return finite
    return jax.lax.pmin(finite.astype(jnp.int32), axis_name).astype(bool)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_float(leaf: Any) -> bool:
    if hasattr(leaf, "dtype"):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def _map_floats(function: Callable[[jax.Array], jax.Array], tree: Tree) -> Tree:
    def apply(leaf: Any) -> Any:
        if not _is_float(leaf):
            return leaf
        leaf = jnp.asarray(leaf)
        result = function(leaf.astype(jnp.float32) if leaf.dtype.itemsize < 4 else leaf)
        # bf16 has f32's range. In float16, the result could overflow or flush to zero.
        return result.astype(leaf.dtype) if leaf.dtype == jnp.bfloat16 else result

    return jax.tree.map(apply, tree)
