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
from bf16lower._jitting.call import Call
from bf16lower._jitting.forms import Args, Kwargs
from bf16lower._jitting.jit_options import replacing
from bf16lower._jitting.tagging import is_bf16
from bf16lower._lowering.marks import Form
from bf16lower._lowering.outermost import record_of
from bf16lower._lowering.records import quietly
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.result_kinds import ResultKind, result_kinds
from bf16lower_passes.analysis.state import State
from bf16lower_passes.decisions import Decision, Source
from bf16lower_passes.declarations import FitMemory, Pass
from bf16lower_passes.ir.inlining import copy_module
from bf16lower_passes.ir.locations import source_of
from bf16lower_passes.ir.op_table import ELEMENTWISE, REDUCTIONS
from bf16lower_passes.judge import Expected, Judge
from bf16lower_passes.pipeline import run_passes
from bf16lower_passes.transforms.drop_effects import DropEffects
from bf16lower_passes.transforms.reference import Reference
from bf16lower_passes.verdicts import is_inexact

Fact = TypeVar("Fact")


@dataclass(frozen=True)
class Run:
    """What one run gave, and would have left behind."""

    returned: Any
    refs: list[jax.Array]  # The last values of those that the function writes.
    consumed: list[jax.Array]  # The donated arguments whose copies it used up.
    seconds: float

    @property
    def results(self) -> list[Any]:
        return [*jax.tree.leaves(self.returned), *self.refs]


@dataclass(frozen=True)
class Trial:
    """One compiled form of the function. `leading` is its key, if it takes one."""

    trials: "Trials"
    compiled: Any
    leading: tuple[Any, ...] = ()

    def run(self, *leading: Any) -> Run:
        def call(args: Args, kwargs: Kwargs) -> Any:
            given: Any = self.trials.forms.arguments.dynamic(args, kwargs)
            positional = [given.pop(number) for number in range(len(args)) if number in given]
            return self.compiled(*(leading or self.leading), *positional, **given)

        return self.trials.run(call)


class Trials(Call):
    """A call that can also be tried out. Each fact about it is found when it is first needed."""

    def under(self, **changes: Any) -> "Trials":
        """The same call with other settings."""
        return Trials(self.forms.under(**changes), self.args, self.kwargs, self.key)

    # What there is to know of the program.

    @cached_property
    def traced(self) -> Any:
        return self.jit.jitted.trace(*self.leading, *self.args, **self.kwargs)

    @cached_property
    def lowering(self) -> Any:
        """JAX's stage for the very program that a call runs."""
        with quietly():
            return self.traced.lower()

    @cached_property
    def devices(self) -> Devices:
        return Devices(_compat.devices_of(self.lowering))

    @cached_property
    def paths(self) -> list[str]:
        return _compat.argument_names(self.traced.jaxpr, len(self.leaves))

    @cached_property
    def refs(self) -> list[Any]:
        """Those that it writes."""
        inputs = [*jax.tree.leaves(self.leading), *self.leaves]
        return _compat.written_refs(self.traced.jaxpr, inputs)

    @cached_property
    def donated(self) -> list[jax.Array]:
        infos = jax.tree.leaves(self.traced.args_info)[len(jax.tree.leaves(self.leading)) :]
        given = (leaf for leaf, info in zip(self.leaves, infos, strict=True) if info.donated)
        return [x for x in given if isinstance(x, jax.Array) and not isinstance(x, jax.Ref)]

    @property
    def has_nested(self) -> bool:
        """Whether decorated functions inside it round under policies of their own."""
        return self.record.has_nested and not self.forms.settings.spares_nested

    @cached_property
    def uses_float16(self) -> bool:
        is_chosen = self.forms.settings.policy.compute == "float16"
        return is_chosen or self.analyse(lambda program: program.has_dtype({"f16"}))

    @cached_property
    def updated_arguments(self) -> dict[str, Source | None]:
        """The bf16 arguments from which a result of their type is computed elementwise."""

        def find(program: Program) -> dict[str, Source | None]:
            state = State(program, "bf16", None, through=ELEMENTWISE | REDUCTIONS)
            pieces = (*state.pieces, *state.near_misses)
            return {piece.name: source_of(piece.value.producer.op.location) for piece in pieces}

        return self.analyse(find) if any(map(is_bf16, self.leaves)) else {}

    @cached_property
    def lasting_effect(self) -> Decision | None:
        """A side effect that each run would repeat."""
        if not self.traced.jaxpr.effects:
            return None
        return next(iter(run_passes(self.record.original, [DropEffects()]).decisions), None)

    def analyse(self, analysis: Callable[[Program], Fact]) -> Fact:
        """Of the program as it was written."""
        with self.record.original.context, ir.Location.unknown():
            return analysis(self._program)

    @cached_property
    def _program(self) -> Program:
        return Program(copy_module(self.record.original))

    # Its forms.

    def lowered(self) -> Trial:
        return Trial(self, self._silenced(self.lowering).compile(), self.leading)

    def original(self) -> Trial:
        with quietly():
            lowering = self.forms.plain.lower(*self.args, **self.kwargs)
        return Trial(self, self._silenced(lowering).compile())

    def reference(self, perturb: bool = False) -> Trial:
        if self.has_nested:
            return self.under(spares_nested=True).reference(perturb)
        platform = _compat.devices_of(self.lowering)[0].platform
        options = self.analyse(lambda program: options_for_one_run(program, platform))
        passes: list[Pass] = [Reference(perturb)]
        if self.record.budget not in ("auto", "off"):
            passes.append(FitMemory(self.record.budget, self.record.report.target))  # type: ignore[arg-type]
        original = _compat.with_module(self.lowering, self.record.original)
        return Trial(self, self._silenced(original, *passes).compile(options), self.leading)

    def switched(
        self, words: int, **changes: Any
    ) -> tuple[Callable[[Sequence[int]], Run], tuple[Decision, ...]]:
        """A form with that many further words in its key, as a function of them; its decisions."""

        def key(switches: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
            halves = np.array([0, 0, *switches], np.uint32)
            return halves, np.zeros_like(halves)

        jit = self.forms.under(**changes).jit(Form.KEYED, len(self.args))
        with quietly():
            lowering = jit.jitted.lower(key([0] * words), *self.args, **self.kwargs)
        trial = Trial(self, self._silenced(lowering).compile())
        decisions = record_of(lowering, jit.mark).report.decisions
        return lambda switches: trial.run(key(switches)), decisions

    def _silenced(self, lowering: Any, *passes: Pass) -> Any:
        silencing = [DropEffects()] if self.traced.jaxpr.effects else []
        if not (silencing or passes):
            return lowering
        outcome = run_passes(lowering.compiler_ir(), [*silencing, *passes])
        return _compat.with_module(lowering, outcome.module)

    # Running them.

    def run(self, call: Callable[[Args, Kwargs], Any]) -> Run:
        """`call(args, kwargs)`, on copies of what it would consume or change."""
        before = [ref[...] for ref in self.refs]
        copies = jax.block_until_ready({id(leaf): _copy(leaf) for leaf in self.donated})
        trees = self.forms.arguments.dynamic(self.args, self.kwargs) if copies else {}
        given = {n: jax.tree.map(lambda x: copies.get(id(x), x), tree) for n, tree in trees.items()}
        args, kwargs = replacing(self.args, self.kwargs, given)
        jax.block_until_ready(self.leaves)
        start = time.perf_counter()
        returned = jax.block_until_ready(call(args, kwargs))
        after = jax.block_until_ready([ref[...] for ref in self.refs])
        seconds = time.perf_counter() - start
        self._set_refs(before)
        consumed = [leaf for leaf in self.donated if copies[id(leaf)].is_deleted()]
        return Run(returned, after, consumed, seconds)

    def commit(self, run: Run) -> Any:
        """Leave the arguments as that run would have left them, had it been the real call."""
        self._set_refs(run.refs)
        for leaf in run.consumed:
            leaf.delete()
        return run.returned

    def _set_refs(self, values: Sequence[jax.Array]) -> None:
        for ref, value in zip(self.refs, values, strict=True):
            ref[...] = value

    def judge_by(self, reference: Run) -> Judge:
        """Of runs' `results`, each by its kind."""
        kinds = self.analyse(lambda program: result_kinds(program, program.entries[0]))
        by_path, described = (
            dict(zip(self.paths, self.leaves, strict=True)),
            _described(reference.returned),
        )
        expected = [
            Expected(path, value, kind, by_path.get(kind.argument), family)
            for (path, value, family), kind in zip(described, kinds, strict=False)
        ]
        trains = any(kind.measure == "direction" for kind in kinds[len(described) :])
        for number, (ref, value) in enumerate(zip(self.refs, reference.refs, strict=True)):
            if trains and is_inexact(ref.dtype):
                step = ResultKind("direction", "ref")
                expected.append(Expected(f"ref {number}", value, step, ref[...]))
            else:
                expected.append(Expected.plain(f"ref {number}", value))
        tolerance = self.forms.settings.policy.tolerance
        return Judge(expected, tolerance, self.devices, self.uses_float16)

    def measure_against(self, tree: Any) -> Judge:
        """Of the leaves of trees like this one: each array's own error, whatever it is for."""
        return Judge([Expected.plain(*each) for each in _described(tree)], holder=self.devices)


def _described(results: Any) -> list[tuple[str, Any, Any]]:
    """Paths, values and families. In `(loss, gradients)`, the gradients are one family."""
    has_families = isinstance(results, tuple)
    return [
        (
            f"result{jax.tree_util.keystr(path)}",
            leaf,
            path[0] if has_families and path[1:] else None,
        )
        for path, leaf in jax.tree.leaves_with_path(results)
    ]


def _copy(array: jax.Array) -> Any:
    place = None if array.is_fully_addressable else array.sharding
    return jax.device_put(array, place, may_alias=False)
