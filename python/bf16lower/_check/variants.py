"""Tell apart the programs that one function runs, so that each gets a check of its own."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from bf16lower._jitting.jit_options import ArgumentOptions, by_name


def variant_of(
    options: ArgumentOptions, args: Sequence[Any], kwargs: dict[str, Any], with_shapes: bool
) -> Hashable:
    """A call's static arguments, and the tree of the others."""
    dynamic = options.dynamic(args, kwargs)
    given = by_name(args, kwargs).items()
    static = tuple((name, _comparable(value)) for name, value in given if name not in dynamic)
    leaves, tree = jax.tree.flatten(list(dynamic.values()))
    shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves) if with_shapes else None
    return static, shapes, str(tree)  # The tree itself may hold the function, and keep it alive.


def _comparable(value: Any) -> Hashable:
    """As for `jax.jit`, 1 and True differ. An object like `self` is not kept alive."""
    kind: Any = type(value)
    has_only_identity = kind.__eq__ is object.__eq__ and kind.__weakrefoffset__
    return weakref.ref(value) if has_only_identity else (kind, value)
