"""A direct call of a decorated function, which can be tried out in any of its lowered forms."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np

from bf16lower import _compat
from bf16lower._check.subject import Subject
from bf16lower._jitting.call import Call
from bf16lower._jitting.jit_options import by_name, replacing
from bf16lower._lowering.marks import Form
from bf16lower._lowering.outermost import record_of
from bf16lower._lowering.records import quietly
from bf16lower_passes.decisions import Decision


class Trials(Call, Subject):
    """It consumes no donated argument, changes no ref and prints nothing, but in `make`."""

    def under(self, **changes: Any) -> Self:
        return type(self)(self.forms.under(**changes), self.args, self.kwargs, self.key)

    def with_leaves(self, replace: Callable[[Any], Any]) -> Self:
        trees = self.forms.arguments.dynamic(self.args, self.kwargs)
        given = {name: jax.tree.map(replace, tree) for name, tree in trees.items()}
        return type(self)(self.forms, *replacing(self.args, self.kwargs, given), self.key)

    @cached_property
    def traced(self) -> Any:
        return self.jit.jitted.trace(*self.leading, *self.args, **self.kwargs)

    @cached_property
    def lowering(self) -> Any:
        """JAX's stage for the very program that a call runs."""
        with quietly():
            return self.traced.lower()

    @property
    def jaxpr(self) -> Any:
        return self.traced.jaxpr

    @property
    def computation(self) -> Any:
        return _compat.computation_of(self.lowering)

    @property
    def inputs(self) -> list[Any]:
        return [*jax.tree.leaves(self.leading), *self.leaves]

    @cached_property
    def paths(self) -> list[str]:
        """Of `leaves`."""
        return _compat.argument_names(self.jaxpr, len(self.leaves))

    @cached_property
    def donated(self) -> list[jax.Array]:
        infos = jax.tree.leaves(self.traced.args_info)[len(jax.tree.leaves(self.leading)) :]
        given = (leaf for leaf, info in zip(self.leaves, infos, strict=True) if info.donated)
        return [x for x in given if isinstance(x, jax.Array) and not isinstance(x, jax.Ref)]

    @property
    def static_part(self) -> Hashable:
        dynamic = self.forms.arguments.dynamic(self.args, self.kwargs)
        given = by_name(self.args, self.kwargs).items()
        static = repr([(name, value) for name, value in given if name not in dynamic])
        return static, str(jax.tree.structure(list(dynamic.values())))

    def result_names(self) -> list[tuple[str, Hashable]]:
        tree = self.traced.out_tree
        return names_in(tree.unflatten([0] * tree.num_leaves))

    def switched(
        self, words: int, **changes: Any
    ) -> tuple[Callable[[Sequence[int]], Any], tuple[Decision, ...]]:
        """A form with that many further words in its key, as a function of them; its decisions."""

        def key(switches: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
            halves = np.array([0, 0, *switches], np.uint32)
            return halves, np.zeros_like(halves)

        jit = self.forms.under(**changes).jit(Form.KEYED, len(self.args))
        with quietly():
            lowering = jit.jitted.lower(key([0] * words), *self.args, **self.kwargs)
        run = self._keyed(lowering)
        return lambda switches: run(key(switches)), record_of(lowering, jit.mark).report.decisions

    def _keyed(self, lowering: Any) -> Callable[[Any], Any]:
        run = self.tried(_compat.computation_of(lowering))
        return lambda key: run([*key, *self.leaves])


def names_in(results: Any) -> list[tuple[str, Hashable]]:
    """Paths and families. In `(loss, gradients)`, the gradients are one family."""
    has_families = isinstance(results, tuple)
    return [
        (f"result{jax.tree_util.keystr(path)}", path[0] if has_families and path[1:] else None)
        for path, _ in jax.tree.leaves_with_path(results)
    ]
