"""Run a function on fixed arguments, as written or in any lowered form, and leave no trace.

Donated arguments are copied, refs get their values back, and prints are dropped.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import jax
import numpy as np
from jaxlib.mlir import ir

from bf16lower import _compat
from bf16lower._check.devices import Devices
from bf16lower._check.effort import options_for_one_run
from bf16lower._jitting.counter import Placement, key_of
from bf16lower._jitting.forms import Form, Forms
from bf16lower._jitting.jit_options import by_name
from bf16lower._jitting.tagging import is_bf16
from bf16lower._lowering.fitting import counted_sizes
from bf16lower._lowering.listeners import quietly
from bf16lower._lowering.outermost import rewriting_of
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.result_kinds import ResultKind, result_kinds, rounds_anything
from bf16lower_passes.analysis.state import State
from bf16lower_passes.decisions import Decision, Source
from bf16lower_passes.declarations import FitMemory, Pass
from bf16lower_passes.ir.inlining import copy_module
from bf16lower_passes.ir.locations import source_of
from bf16lower_passes.ir.op_table import ELEMENTWISE, REDUCTIONS
from bf16lower_passes.pipeline import run_passes
from bf16lower_passes.report import Report
from bf16lower_passes.transforms.drop_effects import DropEffects
from bf16lower_passes.transforms.reference import Reference

Fact = TypeVar("Fact")


@dataclass(frozen=True)
class Run:
    returned: Any
    refs: list[jax.Array]  # The last values of those that the function writes.
    seconds: float


class Trial:
    """One compiled form of the function. `leading` is its key, if it takes one."""

    def __init__(
        self,
        trials: "Trials",
        lowered: Any,
        leading: tuple[Any, ...],
        options: dict[str, Any] | None = None,
    ) -> None:
        self._trials, self._leading = trials, leading
        self.compiled = lowered.compile(options)

    def run(self, *leading: Any) -> Run:
        def call(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            given: Any = self._trials.forms.arguments.dynamic(args, kwargs)
            positional = [given.pop(number) for number in range(len(args)) if number in given]
            return self.compiled(*(leading or self._leading), *positional, **given)

        return self._trials.run(call)

    @property
    def memory(self) -> int:
        """Bytes on one device: arguments, results and temporaries, less what they share."""
        return sum(counted_sizes(self.compiled.memory_analysis()))


class Trials:
    """For arguments that `jax.jit` takes. `key` is a step number or a PRNG key."""

    def __init__(
        self,
        forms: Forms,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        key: Any = 0,
        form: Form | None = None,
        placement: Placement = None,
    ) -> None:
        """`form` and `placement` are those of the real call, if there is one."""
        self.forms, self.args, self.kwargs, self._key = forms, args, kwargs, key
        if form is None:
            form, placement = forms.form_for(args, kwargs), forms.placement(args, kwargs)
        self._program: Program | None = None
        self._leading = (key_of(key, placement),) if form is Form.KEYED else ()
        jitted = forms.jitted(form, len(args))
        self._traced = jitted.trace(*self._leading, *args, **kwargs)
        self.leaves = jax.tree.leaves(list(forms.arguments.dynamic(args, kwargs).values()))
        inputs = [*jax.tree.leaves(self._leading), *self.leaves]
        self.refs = _compat.written_refs(self._traced.jaxpr, inputs)
        infos = jax.tree.leaves(self._traced.args_info)
        self.donated = [
            leaf
            for leaf, info in zip(inputs, infos, strict=True)
            if info.donated and isinstance(leaf, jax.Array) and not isinstance(leaf, jax.Ref)
        ]
        names = self._traced.jaxpr.jaxpr.debug_info.safe_arg_names(len(inputs))
        self.paths = list(names[len(inputs) - len(self.leaves) :])

    def under(self, **changes: Any) -> "Trials":
        """The same call with other settings."""
        return Trials(self.forms.under(**changes), self.args, self.kwargs, self._key)

    @cached_property
    def lowering(self) -> Any:
        """JAX's stage for the very program that a call runs."""
        with quietly():
            return self._traced.lower()

    @cached_property
    def devices(self) -> Devices:
        return Devices(_compat.devices_of(self.lowering))

    @property
    def report(self) -> Report:
        return rewriting_of(self.lowering).report

    @property
    def has_nested(self) -> bool:
        """Whether decorated functions inside it round under policies of their own."""
        return rewriting_of(self.lowering).has_nested and not self.forms.settings.spares_nested

    @cached_property
    def kinds(self) -> list[ResultKind]:
        """Of the arrays that it returns, and then of its refs."""
        return self._analyse(lambda program: result_kinds(program, program.entries[0]))

    @property
    def rounds_as_written(self) -> bool:
        return self._analyse(rounds_anything)

    @property
    def has_loop(self) -> bool:
        return self._analyse(lambda program: any(node.is_carry for node in program.in_order()))

    @cached_property
    def uses_float16(self) -> bool:
        is_chosen = self.forms.settings.policy.compute == "float16"
        return is_chosen or self._analyse(lambda program: program.has_dtype({"f16"}))

    @property
    def updated_arguments(self) -> dict[str, Source | None]:
        """The bf16 arguments from which a result of their type is computed elementwise."""

        def find(program: Program) -> dict[str, Source | None]:
            state = State(program, "bf16", None, through=ELEMENTWISE | REDUCTIONS)
            pieces = (*state.pieces, *state.near_misses)
            return {piece.name: source_of(piece.value.producer.op.location) for piece in pieces}

        return self._analyse(find) if any(map(is_bf16, self.leaves)) else {}

    def _analyse(self, analysis: Callable[[Program], Fact]) -> Fact:
        module = rewriting_of(self.lowering).original
        with module.context, ir.Location.unknown():
            if self._program is None:
                self._program = Program(copy_module(module))
            return analysis(self._program)

    @cached_property
    def lasting_effect(self) -> Decision | None:
        """A side effect that each run would repeat."""
        module = rewriting_of(self.lowering).original
        has_effects = bool(self._traced.jaxpr.effects)
        return next(
            iter(run_passes(module, [DropEffects()]).decisions if has_effects else ()), None
        )

    def lowered(self) -> Trial:
        return Trial(self, self._silenced(self.lowering), self._leading)

    def original(self) -> Trial:
        return Trial(self, self._silenced(self.forms.plain.lower(*self.args, **self.kwargs)), ())

    def reference(self, perturb: bool = False) -> Trial:
        if self.has_nested:
            return self.under(spares_nested=True).reference(perturb)
        original = _compat.with_module(self.lowering, rewriting_of(self.lowering).original)
        platform = _compat.devices_of(self.lowering)[0].platform
        options = self._analyse(lambda program: options_for_one_run(program, platform))
        passes: list[Pass] = [Reference(perturb)]
        if (budget := rewriting_of(self.lowering).budget) not in ("auto", "off"):
            passes.append(FitMemory(budget, self.report.target))  # type: ignore[arg-type]
        return Trial(self, self._silenced(original, *passes), self._leading, options)

    def switched(
        self, words: int, **changes: Any
    ) -> tuple[Callable[[Sequence[int]], Run], tuple[Decision, ...]]:
        """A form with that many further words in its key, as a function of them; its decisions."""

        def key(switches: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
            halves = np.array([0, 0, *switches], np.uint32)
            return halves, np.zeros_like(halves)

        jitted = self.forms.under(**changes).keyed(len(self.args))
        with quietly():
            lowering = jitted.lower(key([0] * words), *self.args, **self.kwargs)
        trial = Trial(self, self._silenced(lowering), ())
        return lambda switches: trial.run(key(switches)), rewriting_of(lowering).report.decisions

    def run(self, call: Callable[[Sequence[Any], dict[str, Any]], Any]) -> Run:
        """`call(args, kwargs)`, on copies of what it would consume or change."""
        before = [ref[...] for ref in self.refs]
        args, kwargs = jax.block_until_ready(self._with_copies())
        start = time.perf_counter()
        returned = jax.block_until_ready(call(args, kwargs))
        after = jax.block_until_ready([ref[...] for ref in self.refs])
        seconds = time.perf_counter() - start
        self._set_refs(before)
        return Run(returned, after, seconds)

    def commit(self, run: Run) -> Any:
        """Leave the arguments as that run would have left them, had it been the real call."""
        self._set_refs(run.refs)
        for leaf in self.donated:
            leaf.delete()
        return run.returned

    def _set_refs(self, values: Sequence[jax.Array]) -> None:
        for ref, value in zip(self.refs, values, strict=True):
            ref[...] = value

    def _with_copies(self) -> tuple[Sequence[Any], dict[str, Any]]:
        if not self.donated:
            return self.args, self.kwargs
        donated = set(map(id, self.donated))

        def copy(leaf: Any) -> Any:
            if id(leaf) not in donated:
                return leaf
            place = None if leaf.is_fully_addressable else leaf.sharding
            return jax.device_put(leaf, place, may_alias=False)

        given = by_name(self.args, self.kwargs)
        for name, tree in self.forms.arguments.dynamic(self.args, self.kwargs).items():
            given[name] = jax.tree.map(copy, tree)
        return [given[n] for n in range(len(self.args))], {n: given[n] for n in self.kwargs}

    def _silenced(self, lowering: Any, *passes: Pass) -> Any:
        silencing = [DropEffects()] if self._traced.jaxpr.effects else []
        if not (silencing or passes):
            return lowering
        outcome = run_passes(lowering.compiler_ir(), [*silencing, *passes])
        return _compat.with_module(lowering, outcome.module)
