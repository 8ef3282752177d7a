"""Catch updates that are rounded away where no rule can see it, by how a function is called.

`w * decay` reads like `logits * scale`. But only state comes back as the same argument call after
call, and then changes by little. And a function that returns gradients never sees their update,
but it does see the weights stop moving.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np

from bf16lower import _compat
from bf16lower._check.calls import DirectCall, ReplayableCall
from bf16lower._check.sampling import Sampling
from bf16lower._jitting.jit_options import signature_of
from bf16lower._jitting.tagging import is_bf16, is_narrow
from bf16lower._warnings import STAGE
from bf16lower_passes.analysis.state.arguments import decay_rates, updated_arguments
from bf16lower_passes.check.gaps import Digest, Expected
from bf16lower_passes.check.judge import Judge
from bf16lower_passes.decisions import PURE_STATE, Decision, Source

STREAK = 32
LARGEST_CHANGE = 1 / 16
_MOST_CALLS = 3 * STREAK  # A pure function is not watched for ever.
_SAMPLED_ELEMENTS = 2**16
_MOST_WEIGHTS, _FEWEST_ELEMENTS = 8, 2**10
# Of so many weights that should have moved, a stall leaves fewer than this share that did.
_FEWEST_MOVES, _STALLED_SHARE = 30, 0.1


class Suspect(NamedTuple):
    """An argument of 16 bits or fewer that may be state."""

    path: str
    source: Source | None  # Of the result that is computed from it.
    is_rounded: bool = False  # By noise from its own bits, which stalls if its value never varies.


def updated_leaves(call: DirectCall) -> dict[int, Suspect]:
    """The narrow arguments that a result of their type is computed from, by their places."""
    updated = call.analyse(updated_arguments) if any(map(_is_narrow_array, call.leaves)) else {}
    return {n: Suspect(p, updated[p]) for n, p in enumerate(call.paths) if p in updated}


def suspects_of(call: DirectCall) -> dict[int, Suspect]:
    """The arguments that may be state and are not in the report, and a pure function's state."""
    if call.settings.state is not None:
        return {}
    told = {each.path: each.code for each in call.record.report.decisions if each.action != "kept"}
    return {
        number: Suspect(each.path, each.source, is_rounded=each.path in told)
        for number, each in updated_leaves(call).items()
        if told.get(each.path, PURE_STATE) == PURE_STATE
    }


class Watch:
    """Follows the suspects through a function's first calls."""

    def __init__(self, suspects: dict[int, Suspect]) -> None:
        self._doubts = suspects
        self._streaks = dict.fromkeys(self._doubts, 0)
        self._sources: dict[int, int] = {}  # For each of those arguments, the result that it was.
        self._results: dict[int, tuple[int, weakref.ref[Any]]] = {}  # The last call's, by id.
        self._olds: dict[int, Digest] = {}  # The arguments, some way into their streaks.
        self._calls = 0

    @property
    def has_given_up(self) -> bool:
        return self._calls >= _MOST_CALLS

    @property
    def is_over(self) -> bool:
        return not self._doubts or self.has_given_up

    def follow(self, call: DirectCall) -> dict[int, Suspect]:
        """Note a call's arguments. Once some have come back often enough, that ends the watch, and
        gives those that are state."""
        self._calls += 1
        for number in self._doubts:
            leaf = call.leaves[number]
            source, result = self._results.get(id(leaf), (-1, lambda: None))
            is_back = result() is leaf
            goes_on = is_back and self._sources.get(number, source) == source
            self._streaks[number] = self._streaks[number] + 1 if goes_on else int(is_back)
            self._sources[number] = source
        # One that is rounded may rest for a call or two, so it is given half of the streak.
        earlier = {n: STREAK // 2 if d.is_rounded else STREAK - 1 for n, d in self._doubts.items()}
        self._olds |= _digests(call, [n for n in self._doubts if self._streaks[n] == earlier[n]])
        news = _digests(call, [n for n in self._doubts if self._streaks[n] >= STREAK])
        if not news:
            return {}
        doubts, olds, self._doubts, self._olds = self._doubts, self._olds, {}, {}
        return {n: doubts[n] for n, new in news.items() if _is_stuck(doubts[n], new, olds[n])}

    def note_results(self, returned: Any) -> None:
        leaves = enumerate(jax.tree.leaves(returned))
        self._results = {id(x): (n, weakref.ref(x)) for n, x in leaves if isinstance(x, jax.Array)}


def state_fault(call: DirectCall, found: dict[int, Suspect]) -> tuple[Decision, tuple[int, ...]]:
    """The warning about these arguments, and the `state=` that mends it, if one does."""
    (number, first), *others = found.items()
    more, dtype = f" (and {len(others)} more)" if others else "", _dtype_name(call.leaves[number])
    fault = (
        f"{call.settings.name}'s {dtype} argument {first.path}{more} keeps coming back with a "
        "small change, so it is state, and rounding to nearest loses its updates"
    )
    if first.is_rounded:
        fault = f"{fault.partition(' with a ')[0]} unchanged, so its updates may be rounded away"
    numbers = state_numbers(call, list(found))
    remedy = f"pass state={numbers} to precision_lower"
    if call.settings.is_unedited:
        remedy = "keep it in f32"
    place: dict[str, Any] = {"source": first.source, "path": first.path}
    return Decision(STAGE, "warning", "", fault, remedy, code="watched-state", **place), numbers


def state_numbers(call: DirectCall, places: Sequence[int]) -> tuple[int, ...]:
    """What `state=` must be, to name the leaves at `places` beside the state that is known."""
    known = set(call.record.report.state)
    wanted = {*places, *(n for n, path in enumerate(call.paths) if path in known)}
    dynamic = call.forms.arguments.dynamic(call.args, call.kwargs)
    owners = [name for name, tree in dynamic.items() for _ in jax.tree.leaves(tree)]
    parameters = signature_of(call.forms.fun).parameters
    numbers = {name: number for number, name in enumerate(parameters)}
    found = (numbers.get(owners[place], owners[place]) for place in wanted)  # type: ignore[arg-type]
    return tuple(sorted({number for number in found if isinstance(number, int)}))


class Stall:
    """Follows the narrow weights whose gradients a function gives, from one check to the next."""

    def __init__(self, call: ReplayableCall) -> None:
        leaves = call.leaves
        narrow = [
            n for n, x in enumerate(leaves) if _is_narrow_array(x) and x.size >= _FEWEST_ELEMENTS
        ]
        if narrow and not call.is_differentiated:
            pairs = zip(call.kinds, _compat.result_avals(call.computation), strict=True)
            shapes = {
                a.shape for kind, a in pairs if kind.measure == "direction" and not kind.arguments
            }
            narrow = [number for number in narrow if leaves[number].shape in shapes]
        self._numbers = sorted(narrow, key=lambda number: -leaves[number].size)[:_MOST_WEIGHTS]
        self._olds: dict[int, Digest] = {}

    def follow(self, call: ReplayableCall) -> Decision | None:
        """The warning, once."""
        olds, self._olds = self._olds, _digests(call, self._numbers)
        moves = {n: _moves(old.sample, self._olds[n].sample) for n, old in olds.items()}
        due, made = (sum(pair[side] for pair in moves.values()) for side in (0, 1))
        if due < _FEWEST_MOVES or made > _STALLED_SHARE * due:
            return None
        number = max(moves, key=moves.__getitem__)
        self._numbers, self._olds = [], {}
        path = _compat.argument_names(call.jaxpr, len(call.leaves))[number]
        fault = (
            f"{call.settings.name}'s {_dtype_name(call.leaves[number])} weights"
            f"{path and f', such as {path},'} have stopped moving, all but the smallest, since the "
            "update that is made outside it is rounded away"
        )
        remedy = "decorate the whole step, with the optimizer's update, or keep the weights in f32"
        return Decision(STAGE, "warning", "", fault, remedy, code="stalled-weights", path=path)


def _moves(old: np.ndarray, new: np.ndarray) -> tuple[float, int]:
    """How many of the larger weights should have moved, going by the smallest; and how many did."""
    spacing = float(ml_dtypes.finfo(old.dtype).eps)
    old, new = (np.nan_to_num(each.astype(np.float64).ravel()) for each in (old, new))
    order, change = np.argsort(np.abs(old)), np.abs(new - old)
    smallest, larger = order[: max(old.size // 100, 16)], order[old.size // 2 :]
    drift = np.median(change[smallest])
    chances = drift / np.maximum(spacing * np.abs(old[larger]), drift + 1e-300)
    return float(chances.sum()), int(np.count_nonzero(change[larger]))


def refuse_lost_rates(call: ReplayableCall) -> None:
    """Raise if a decay rate that lies in the state has been rounded to 1 before we could see it."""
    scalars = {n: x for n, x in enumerate(call.leaves) if _is_narrow_array(x) and not x.shape}
    values = call.devices.on_host(list(scalars.values())) if scalars else []
    if ones := [number for number, value in zip(scalars, values, strict=True) if value == 1]:
        paths, rates = (
            _compat.argument_names(call.jaxpr, len(call.leaves)),
            call.analyse(decay_rates),
        )
        for number in (number for number in ones if paths[number] in rates):
            raise ValueError(
                f"{call.settings.name}'s {paths[number]} is a decay rate that "
                f"{_dtype_name(scalars[number])} has rounded to 1, which would ruin its state; "
                "hold it in f32, as with optax.inject_hyperparams(hyperparam_dtype=jnp.float32)."
            )


def has_finite_arguments(call: ReplayableCall) -> bool:
    floats = [n for n, x in enumerate(call.leaves) if _is_float_array(x)]
    digests = _digests(call, floats).values()
    return all(np.isfinite(each.sample).all() and not any(each.non_finite) for each in digests)


def _is_float_array(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray) and not isinstance(leaf, jax.Ref)
    return is_array and jax.dtypes.issubdtype(leaf.dtype, np.inexact)


def _digests(call: ReplayableCall, numbers: Sequence[int]) -> dict[int, Digest]:
    if not numbers:
        return {}
    leaves = [call.leaves[number] for number in numbers]
    sampling = Sampling(dict(enumerate(x.shape for x in leaves)), _SAMPLED_ELEMENTS, call.devices)
    return dict(zip(numbers, sampling.digests(leaves), strict=True))


def _is_stuck(suspect: Suspect, new: Digest, old: Digest) -> bool:
    if new.shape != old.shape:
        return False
    (change,) = Judge([Expected.plain("", old)]).verdicts([new])
    return (
        bool(old.sample.any()) and not change.error
        if suspect.is_rounded
        else change.error < LARGEST_CHANGE
    )


def _is_narrow_array(leaf: Any) -> bool:
    return is_narrow(leaf) and not isinstance(leaf, jax.Ref)


def _dtype_name(leaf: Any) -> str:
    return "bf16" if is_bf16(leaf) else str(leaf.dtype)
