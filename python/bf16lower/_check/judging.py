"""Judge one run of a function against another, a shard at a time, on the host."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bf16lower._check.devices import Devices
from bf16lower._check.trials import Run, Trials
from bf16lower_passes.analysis.result_kinds import ResultKind
from bf16lower_passes.verdicts import Sums, Verdict, is_inexact, judge, measure

# In chaos, errors of any origin grow to about the same size.
_BEYOND_NOISE = 100


class Judge:
    """Judges runs against the reference, each result by its kind."""

    def __init__(self, trials: Trials, reference: Run) -> None:
        self._trials, self._reference = trials, reference
        self.ignored: set[str] = set()  # Results that f32 itself cannot repeat.
        self._ever_spoiled: set[str] = set()  # Those in which it even makes NaNs by chance.
        count = len(jax.tree.leaves(reference.returned))
        trains = any(kind.measure == "direction" for kind in trials.kinds[count:])
        self._kinds = trials.kinds[:count]
        by_path = dict(zip(trials.paths, trials.leaves, strict=True))
        self._olds = [by_path.get(kind.argument) for kind in self._kinds]
        for ref in trials.refs:
            is_step = trains and is_inexact(ref.dtype)
            self._kinds.append(ResultKind("direction", "ref") if is_step else _by_dtype(ref))
            self._olds.append(ref[...] if is_step else None)

    def verdicts(self, run: Run) -> list[Verdict]:
        tolerance = self._trials.forms.settings.policy.tolerance
        got, want = ([*jax.tree.leaves(r.returned), *r.refs] for r in (run, self._reference))
        paths, families = _describe(self._reference.returned)
        paths += [f"ref {number}" for number in range(len(run.refs))]
        families += [None] * len(run.refs)
        sums = _sums(got, want, self._olds, self._kinds, tolerance, self._trials.devices)
        return judge(paths, self._kinds, sums, tolerance, families, arrays_stand_alone=True)

    def worst(self, run: Run) -> Verdict | None:
        judged = (
            each
            for each, kind in zip(self.verdicts(run), self._kinds, strict=True)
            if each.path not in (self._ever_spoiled if each.is_spoiled else self.ignored)
            and not (kind.handles_overflow and self._trials.uses_float16)
        )
        return max(judged, key=lambda verdict: verdict.excess, default=None)

    def excess(self, run: Run) -> float:
        """The worst error, as a multiple of what is allowed."""
        return worst.excess if (worst := self.worst(run)) else 0.0

    def ignore_chaos(self, perturbed: Run, lowered: Run) -> None:
        """From now on, leave out the results that are wrong in f32 from perturbed inputs."""
        pairs = list(zip(self.verdicts(perturbed), self._kinds, strict=True))
        measures = {kind.measure for verdict, kind in pairs if verdict.is_wrong}
        together = {"direction"} & measures  # Those are judged as one.
        self.ignored = {v.path for v, kind in pairs if v.is_wrong or kind.measure in together}
        self._ever_spoiled = {verdict.path for verdict, _ in pairs if verdict.is_spoiled}
        if self.worst(lowered) is None:  # What is nearly zero, like a residual, is not chaotic.
            errors = zip(self.verdicts(lowered), pairs, strict=True)
            self.ignored -= {
                ours.path
                for ours, (noise, kind) in errors
                if kind.measure == "distance"
                and _BEYOND_NOISE * noise.error < ours.error < math.inf
            }


def plain_verdicts(got: Any, want: Any, devices: Devices) -> list[Verdict]:
    """Each array's own error, whatever it is for."""
    paths, families = _describe(want)
    new, true = jax.tree.leaves(got), jax.tree.leaves(want)
    kinds = [_by_dtype(leaf) for leaf in true]
    sums = _sums(new, true, [None] * len(true), kinds, 0, devices)
    verdicts = judge(paths, kinds, sums, 0, families)
    return [verdict for verdict, leaf in zip(verdicts, true, strict=True) if _is_numeric(leaf)]


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not jnp.issubdtype(leaf.dtype, jax.dtypes.extended)


def _by_dtype(leaf: Any) -> ResultKind:
    is_float = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)
    return ResultKind() if is_float else ResultKind("share")


def _describe(results: Any) -> tuple[list[str], list[Any]]:
    """Paths and families. In `(loss, gradients)`, a gradient's siblings are the other gradients."""
    paths = [path for path, _ in jax.tree.leaves_with_path(results)]
    families = [p[0] if isinstance(results, tuple) and len(p) > 1 else None for p in paths]
    return [f"result{jax.tree_util.keystr(path)}" for path in paths], families


def _sums(
    got: Sequence[Any],
    want: Sequence[Any],
    olds: Sequence[Any],
    kinds: Sequence[ResultKind],
    tolerance: float,
    devices: Devices,
) -> list[Sums]:
    rows = []
    for new, true, old, kind in zip(got, want, olds, kinds, strict=True):
        total = Sums()
        if _is_numeric(new):
            has_old = kind.measure == "direction" and np.shape(old) == new.shape and old is not None
            for shard, true_shard, *start in _shards(new, true, *([old] if has_old else [])):
                total += measure(shard, true_shard, next(iter(start), None), kind, tolerance)
        rows.append(dataclasses.astuple(total))
    return [Sums(*row) for row in devices.total(rows).tolist()] if rows else []


def _shards(first: jax.Array, *others: Any) -> Iterator[list[np.ndarray]]:
    """This process's parts of arrays of one shape. Each element is in one part of one process."""
    if first.is_fully_addressable:
        yield [np.asarray(array) for array in (first, *others)]
        return
    alike = [jax.device_put(array, first.sharding) for array in (first, *others)]
    for shards in zip(*(array.addressable_shards for array in alike), strict=True):
        if shards[0].replica_id == 0:
            yield [np.asarray(shard.data) for shard in shards]
