"""Carry Flax NNX and Equinox objects across `jax.jit`. Neither library is imported from here.

An NNX object is changed in place, and an Equinox module has leaves that are not arrays. Each
argument keeps its position, so argument numbers keep their meaning.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from bf16lower._jitting.jit_options import by_name, replacing


@dataclass(frozen=True)
class _NoKey:
    def __str__(self) -> str:
        return ""


@dataclass
class _Box:
    """Arrays, with what it takes to rebuild their object. It adds nothing to their paths."""

    arrays: Any
    static: Any


jax.tree_util.register_pytree_with_keys(
    _Box,
    lambda box: ([(_NoKey(), box.arrays)], box.static),
    lambda static, children: _Box(next(iter(children)), static),
)


def _nnx_types() -> tuple[type, ...]:
    nnx = sys.modules.get("flax.nnx")
    return () if nnx is None else (nnx.Pytree, nnx.Variable)


def has_nnx_object(tree: Any) -> bool:
    """Whether it holds a module or an optimizer. Variables alone, as in a `State`, are data."""
    return "flax.nnx" in sys.modules and _holds(tree, _nnx_types()[:1])


def _holds(tree: Any, types: tuple[type, ...]) -> bool:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, types))
    return any(isinstance(node, types) for node in nodes)


def paths_before_flattening(trees: list[Any]) -> list[tuple[Any, str]]:
    """`nnx.jit` hands on a model as a list of arrays. For each leaf of `trees`, this gives its
    shape, and its path in such a model or else "". Empty if there is no such model."""
    nnx = sys.modules.get("flax.nnx")
    paths: dict[int, str] = {}
    with contextlib.suppress(Exception):  # No name in a report is worth failing a program for.
        if nnx is not None and _holds(trees, (nnx.NodeStates,)):
            models = nnx.from_tree(
                trees,
                merge_fn=lambda context, _, __, flat: context.unflatten(
                    flat.graphdef, *flat.states
                ),
            )
            for model in models:
                for path, node in nnx.iter_graph(model):
                    for leaf in jax.tree.leaves(node) if isinstance(node, nnx.Variable) else ():
                        paths.setdefault(id(leaf), "".join(f"[{step!r}]" for step in path))
    leaves = jax.tree.leaves(trees) if paths else []
    return [(getattr(leaf, "shape", ()), paths.get(id(leaf), "")) for leaf in leaves]


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | jax.Ref | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _filter(tree: Any) -> _Box:
    leaves, structure = jax.tree.flatten(tree)
    arrays = structure.unflatten([leaf if _is_array(leaf) else None for leaf in leaves])
    others = tuple((None, None) if _is_array(leaf) else (type(leaf), leaf) for leaf in leaves)
    return _Box(arrays, (structure, others))


def _unfilter(box: _Box) -> Any:
    structure, others = box.static
    arrays = iter(jax.tree.leaves(box.arrays))
    return structure.unflatten([next(arrays) if kind is None else leaf for kind, leaf in others])


class Boxed:
    """One call's arguments, in a form that `pure(fun)` takes and `jax.jit` accepts."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], traced: dict[Any, Any]) -> None:
        """`traced` are those that may be boxed, by number or name."""
        self._objects = {str(n): v for n, v in traced.items() if _holds(v, _nnx_types())}
        equinox = sys.modules.get("equinox")
        filters = equinox is not None and _holds(list(traced.values()), (equinox.Module,))
        self.is_updated = bool(self._objects)
        self.is_needed = filters or self.is_updated
        boxes = {
            name: _filter(value) for name, value in traced.items() if filters and not self._objects
        }
        if self._objects:
            # Split together, so that what they share stays shared.
            graph, state = sys.modules["flax.nnx"].split(self._objects)
            names = (name for name in traced if str(name) in self._objects)
            boxes = {name: _Box(state.get(str(name), {}), ("nnx", graph)) for name in names}
        self.args, self.kwargs = replacing(args, kwargs, boxes)

    def results(self, returned: Any) -> Any:
        """The function's own results, of all that its pure form returns."""
        return returned[0] if self._objects else _unfilter(returned)

    def finish(self, returned: Any) -> Any:
        """As `results`, and NNX objects take their new state."""
        if self._objects:
            state = {box.static: box.arrays for box in returned[1]}
            sys.modules["flax.nnx"].update(self._objects, state)
        return self.results(returned)


def box_all(args: Sequence[Any], kwargs: dict[str, Any]) -> Boxed:
    """For a compiled function, which is not given its static arguments."""
    return Boxed(args, kwargs, by_name(args, kwargs))


def unboxed(returned: Any) -> Any:
    return _unfilter(returned) if isinstance(returned, _Box) else returned


def pure(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`fun`, for the arguments of a `Boxed`."""

    @functools.wraps(fun, updated=())
    def unboxing(*args: Any, **kwargs: Any) -> Any:
        boxes = {n: value for n, value in by_name(args, kwargs).items() if isinstance(value, _Box)}
        kind, graph = next(iter(boxes.values())).static
        is_nnx = kind == "nnx"  # Not `!=` below: a PyTreeDef is neither equal nor unequal to it.
        if is_nnx:
            nnx = sys.modules["flax.nnx"]
            state = nnx.State({str(name): box.arrays for name, box in boxes.items()})
            objects = nnx.merge(graph, state, copy=True)
            given = {name: objects[str(name)] for name in boxes}
        else:
            given = {name: _unfilter(box) for name, box in boxes.items()}
        args, kwargs = replacing(args, kwargs, given)
        results = fun(*args, **kwargs)
        if not is_nnx:
            return _filter(results)
        return results, [_Box(arrays, name) for name, arrays in nnx.state(objects).items()]

    return unboxing
