"""A call as the check sees it: one that can be tried out, and leave no trace."""

import abc
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, Self, TypeVar

import jax
from jaxlib.mlir import ir

from bf16lower import _compat
from bf16lower._check.devices import Devices
from bf16lower._check.sampling import MOST_ELEMENTS, Probe, Sampling
from bf16lower._lowering.marks import Settings
from bf16lower._lowering.records import Record
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.results import ResultKind, result_kinds
from bf16lower_passes.decisions import Decision
from bf16lower_passes.declarations import Pass
from bf16lower_passes.ir.inlining import copy_module
from bf16lower_passes.judging import Digest
from bf16lower_passes.pipeline import run_passes
from bf16lower_passes.transforms.drop_effects import DropEffects
from bf16lower_passes.transforms.sample_results import SampleResults

Fact = TypeVar("Fact")
_MOST_COPIED_BYTES = 4 * MOST_ELEMENTS  # No more than a sample takes.


class Subject(abc.ABC):
    """Each fact about it is found when it is first needed.

    Attributes:
        leaves: of the user's arguments.
    """

    record: Record
    leaves: list[Any]
    is_differentiated = False  # It is the forward half of an eager `grad`.

    @property
    @abc.abstractmethod
    def jaxpr(self) -> Any:
        """A closed one."""

    @property
    @abc.abstractmethod
    def computation(self) -> Any:
        """JAX's object for the very program that the call runs."""

    @property
    @abc.abstractmethod
    def donated(self) -> list[jax.Array]:
        """Those of `leaves` that the call may consume."""

    @property
    @abc.abstractmethod
    def static_part(self) -> Hashable:
        """What tells it from the function's other programs, shapes aside. It holds nothing."""

    @abc.abstractmethod
    def result_names(self) -> list[tuple[str, Hashable]]:
        """The path and the family of each result that is judged, but for refs."""

    @abc.abstractmethod
    def make(self) -> Any:
        """Make the call."""

    @abc.abstractmethod
    def under(self, **changes: Any) -> Self:
        """The same call with other settings."""

    @abc.abstractmethod
    def with_leaves(self, replace: Callable[[Any], Any]) -> Self:
        """The same call with `replace(leaf)` for each of `leaves`."""

    @property
    def settings(self) -> Settings:
        return self.record.mark.settings

    @property
    def inputs(self) -> list[Any]:
        """All that its program takes."""
        return self.leaves

    @cached_property
    def devices(self) -> Devices:
        return Devices(_compat.devices_of(self.computation))

    @cached_property
    def has_refs(self) -> bool:
        return any(_compat.which_results_are_refs(self.computation))

    @property
    def has_nested(self) -> bool:
        """Whether decorated functions inside it round under policies of their own."""
        return self.record.has_nested and not self.settings.spares_nested

    @cached_property
    def uses_float16(self) -> bool:
        is_chosen = self.settings.policy.compute == "float16"
        return is_chosen or self.analyse(lambda program: program.has_dtype({"f16"}))

    @cached_property
    def lasting_effect(self) -> Decision | None:
        """A side effect that each run would repeat."""
        if not self.jaxpr.effects:
            return None
        return next(iter(run_passes(self.record.original, [DropEffects()]).decisions), None)

    @cached_property
    def sampling(self) -> Sampling:
        count, avals = len(self.result_names()), _compat.result_avals(self.computation)
        flags = _compat.which_results_are_refs(self.computation)
        judged = [a if n < count or flags[n] else None for n, a in enumerate(avals)]
        return Sampling.of(judged, self.devices)

    def kinds(self) -> list[ResultKind]:
        """Of all its results."""
        kinds = self.analyse(lambda program: result_kinds(program, program.entries[0]))
        return kinds[_compat.token_count(self.computation) :]

    def analyse(self, analysis: Callable[[Program], Fact]) -> Fact:
        """Of the program as it was written."""
        with self.record.original.context, ir.Location.unknown():
            return analysis(self._program)

    @cached_property
    def _program(self) -> Program:
        return Program(copy_module(self.record.original))

    def lowered(self) -> Callable[[], Any]:
        """Gives the digests of the lowered program's results."""
        run = self.tried(self.computation)
        return lambda: run(self.inputs)

    def tried(self, computation: Any, *further: Pass) -> Callable[[Sequence[Any]], list[Digest]]:
        """One with the same results as its own, as a function of its inputs."""
        passes = [*self.silencing(), *further, self.sampler()]
        probe = Probe(computation, run_passes(_compat.module_of(computation), passes).module)
        return lambda inputs: self.sampling.read(probe(inputs))[0]

    def silencing(self) -> list[Pass]:
        return [DropEffects()] if self.jaxpr.effects else []

    def sampler(self, arguments: Sequence[int] = (), unrounded: bool = False) -> SampleResults:
        tokens = _compat.token_count(self.computation)
        results = tuple(tokens + number for number in self.sampling.shapes)
        return SampleResults(tokens, results, self.sampling.most, tuple(arguments), unrounded)

    def spared(self, room: int = 0) -> Self | None:
        """One that can be tried out after this call is made, if the copies that it takes are small
        or fit in `room`."""
        if self.has_refs or sum(x.nbytes for x in self.donated) > max(room, _MOST_COPIED_BYTES):
            return None
        copies = {id(leaf): copy_of(leaf) for leaf in self.donated}
        return self.with_leaves(lambda x: copies.get(id(x), x)) if copies else self

    def following(self, returned: Any) -> Self | None:
        """Now that it is made: the call with its results in place of the arguments it consumed."""
        results = [x for x in jax.tree.leaves(returned) if isinstance(x, jax.Array)]
        heirs = {}
        for leaf in (x for x in self.donated if x.is_deleted()):
            alike = (
                n for n, x in enumerate(results) if (x.shape, x.dtype) == (leaf.shape, leaf.dtype)
            )
            if (number := next(alike, None)) is None:
                return None
            heirs[id(leaf)] = results.pop(number)
        return self.with_leaves(lambda x: heirs.get(id(x), x))


def copy_of(array: jax.Array) -> Any:
    place = None if array.is_fully_addressable else array.sharding
    return jax.device_put(array, place, may_alias=False)
