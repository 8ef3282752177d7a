"""What the user allows the passes to do."""

import dataclasses
import difflib
import json
import math
import numbers
import operator
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from bf16lower_passes.budgets import Budget, as_budget
from bf16lower_passes.files import write_atomically

Compute = Literal["bfloat16", "float16", "float32"]
Matmul = Literal["auto", "all", "off"]
Rounding = Literal["auto", "stochastic", "nearest"]
Check = Literal["warn", "repair", "raise", "off"]
AttentionMode = Literal["auto", "fused", "tiled", "off"]
ConvolutionMode = Literal["auto", "onednn", "xla"]

FORMAT = "bf16lower-policy"
FORMAT_VERSION = 3
# The format version that added each field. A policy that leaves them alone is saved without them.
_ADDED_IN_VERSION = dict.fromkeys(
    ("memory", "narrow", "check", "tolerance", "check_every", "attention"), 2
) | {"convolution": 3, "memory_budget": 3}
MAX_FILE_BYTES = 16 * 2**20


def suggest(word: object, choices: Iterable[str]) -> str:
    """The remedy for a word that is not one of `choices`, as the end of a sentence."""
    choices = list(choices)
    listed = ", ".join(map(repr, choices))
    nearest = difflib.get_close_matches(str(word), choices, n=1)
    return f"use one of {listed}" + (f" (the nearest is {nearest[0]!r})" if nearest else "")


@dataclass(frozen=True, init=False, repr=False)
class Policy:
    """Which parts of a program may change precision.

    Attributes:
        compute: the type of matmul operands; "float32" narrows none.
        matmul: "auto" narrows where that pays on the target, "all" wherever it is safe.
        rounding: "auto" is stochastic for state, "stochastic" for every cast to bf16.
        upcast: compute fragile bf16 code in f32.
        collectives: put large float collectives on a 16-bit wire.
        min_collective_bytes: smaller collectives stay as they are.
        widen_results: return a bf16 result that was computed in f32 as f32.
        keep: glob patterns over `jax.named_scope` paths, and op identifiers, to leave in f32.
        memory: store activations in bf16, rebuild them, and tile logits and attention.
        narrow: like `keep`, and its opposite: narrow these ops although a rule objects.
        check: what to do if the first call's result is wrong, against the same program in f32.
        tolerance: the relative error of a forward result that the check accepts.
        check_every: check again after this many calls.
        attention: how long attention avoids storing its scores. "auto" calls a fused kernel where
            one fits, except in an export; "fused" does so there too; "tiled" never does.
        convolution: who runs convolutions on a CPU. "auto" calls oneDNN where that gains, except
            in an export; "onednn" does so wherever it can; "xla" never does.
        memory_budget: what one call may take on each device, in bytes or like "12GiB". "auto" is
            the device's own limit, "min" as little as is possible, and "off" recomputes nothing.
    """

    compute: Compute = "bfloat16"
    matmul: Matmul = "auto"
    rounding: Rounding = "auto"
    upcast: bool = True
    collectives: bool = True
    min_collective_bytes: int = 65536
    widen_results: bool = False
    keep: tuple[str, ...] = ()
    memory: bool = True
    narrow: tuple[str, ...] = ()
    check: Check = "warn"
    tolerance: float = 0.05
    check_every: int | None = None
    attention: AttentionMode = "auto"
    convolution: ConvolutionMode = "auto"
    memory_budget: Budget = "auto"

    def __init__(
        self,
        compute: Compute = "bfloat16",
        matmul: Matmul = "auto",
        rounding: Rounding = "auto",
        upcast: bool = True,
        collectives: bool = True,
        min_collective_bytes: int = 65536,
        widen_results: bool = False,
        keep: Iterable[str] = (),
        memory: bool = True,
        narrow: Iterable[str] = (),
        check: Check = "warn",
        tolerance: float = 0.05,
        check_every: int | None = None,
        attention: AttentionMode = "auto",
        convolution: ConvolutionMode = "auto",
        memory_budget: float | str = "auto",
        **unknown: Any,
    ) -> None:
        for name in unknown:
            known = (field.name for field in dataclasses.fields(self))
            raise TypeError(f"Policy has no field {name!r}; {suggest(name, known)}.")
        if isinstance(compute, str) and compute.startswith("mixed_"):
            raise ValueError(
                f"{compute!r} is a policy's name; pass it by itself, without Policy()."
            )
        self.__dict__.update(
            compute=_choice("compute", compute, Compute),
            matmul=_choice("matmul", matmul, Matmul),
            rounding=_choice("rounding", rounding, Rounding),
            upcast=_flag("upcast", upcast),
            collectives=_flag("collectives", collectives),
            min_collective_bytes=_byte_count(min_collective_bytes),
            widen_results=_flag("widen_results", widen_results),
            keep=_patterns("keep", keep),
            memory=_flag("memory", memory),
            narrow=_patterns("narrow", narrow),
            check=_choice("check", check, Check),
            tolerance=_tolerance(tolerance),
            check_every=_period(check_every),
            attention=_choice("attention", attention, AttentionMode),
            convolution=_choice("convolution", convolution, ConvolutionMode),
            memory_budget=as_budget(memory_budget, "Policy's memory_budget"),
        )

    def __repr__(self) -> str:
        changed = (
            f"{field.name}={getattr(self, field.name)!r}"
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        )
        return f"Policy({', '.join(changed)})"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this policy as versioned JSON."""
        fields = stored_fields(self)
        version = max(_ADDED_IN_VERSION.get(name, 1) for name in fields)
        document = {"format": FORMAT, "version": version, **fields}
        write_atomically(path, (json.dumps(document, indent=2) + "\n").encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        """Read a policy that `save` wrote."""
        with open(os.fspath(path), "rb") as file:
            data = file.read(MAX_FILE_BYTES)
        remedy = "write one with Policy.save"
        try:
            document = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not a JSON policy ({error}); {remedy}.") from None
        if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
            raise ValueError(f"{path} is not a saved policy; {remedy}.")
        version = document.pop("version", None)
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"{path} has policy format version {version!r}, but this bf16lower reads "
                f"versions 1 to {FORMAT_VERSION}; upgrade bf16lower."
            )
        try:
            return cls(**document)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from None


def stored_fields(policy: Policy) -> dict[str, Any]:
    """The fields to write to a file, which earlier releases can read if it uses nothing newer."""
    return {
        field.name: getattr(policy, field.name)
        for field in dataclasses.fields(policy)
        if field.name not in _ADDED_IN_VERSION or getattr(policy, field.name) != field.default
    }


def _choice(name: str, value: object, choices: Any) -> str:
    if isinstance(value, str) and value in get_args(choices):
        return value
    raise ValueError(f"Policy's {name} cannot be {value!r}; {suggest(value, get_args(choices))}.")


def _flag(name: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    raise TypeError(f"Policy's {name} cannot be {value!r}; use True or False.")


def _byte_count(value: object) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    raise ValueError(
        f"Policy's min_collective_bytes cannot be {value!r}; use a whole number, 0 or more."
    )


def _tolerance(value: object) -> float:
    if (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and 0 < float(value) < math.inf
    ):
        return float(value)
    raise ValueError(f"Policy's tolerance cannot be {value!r}; use a number above 0, like 0.05.")


def _period(value: object) -> int | None:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if value is None or (is_whole and operator.index(value) > 0):  # type: ignore[arg-type]
        return None if value is None else operator.index(value)  # type: ignore[arg-type]
    raise ValueError(f"Policy's check_every cannot be {value!r}; use None, or 1 or more calls.")


def _patterns(name: str, keep: object) -> tuple[str, ...]:
    entries = (keep,) if isinstance(keep, str) else keep
    if isinstance(entries, Iterable):
        patterns = tuple(entries)
        if all(isinstance(pattern, str) for pattern in patterns):
            return tuple(sorted(patterns)) if isinstance(entries, set | frozenset) else patterns
    raise TypeError(f"Policy's {name} cannot be {keep!r}; use a tuple of strings, like ('head*',).")


NAMED_POLICIES = {
    "mixed_bfloat16": Policy(),
    "mixed_float16": Policy(compute="float16"),
    "float32": Policy(
        compute="float32",
        matmul="off",
        rounding="nearest",
        upcast=False,
        collectives=False,
        check="off",
    ),
}


def as_policy(policy: object) -> Policy:
    """A policy, from itself or its name."""
    if isinstance(policy, Policy):
        return policy
    if not isinstance(policy, str):
        raise TypeError(
            f"A policy cannot be of type {type(policy).__name__}; pass a Policy(...), "
            "or a name such as 'mixed_bfloat16'."
        )
    if policy not in NAMED_POLICIES:
        raise ValueError(f"There is no policy named {policy!r}; {suggest(policy, NAMED_POLICIES)}.")
    return NAMED_POLICIES[policy]
