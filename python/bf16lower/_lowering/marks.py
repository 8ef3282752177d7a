"""How a `jax.jit` says that it is to be lowered: by a name that carries the settings.

JAX hands a jit's name on through every transform, so none of them needs a rule of ours.
"""

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bf16lower_passes.declarations import Pass
from bf16lower_passes.policy import Policy
from bf16lower_passes.targets import Target


@dataclass(frozen=True)
class Settings:
    """What the passes are to do with one function."""

    name: str
    policy: Policy
    target: Target | None = None
    seed: int = 0
    state: tuple[int, ...] | None = None  # The numbers of the user's arguments.
    is_nested: bool = False  # An enclosing decorator will do the rounding.
    is_unedited: bool = False  # Its caller knows nothing of us, and so cannot pass a key.
    finds_kept_ops: bool = False  # Before a transform renumbers those that `keep` names.
    spares_nested: bool = False  # The decorated functions inside it are to round nothing.
    gated: tuple[str, ...] | None = None  # Ops that further words of the key switch to bf16.
    probe: Pass | None = None  # It follows the pipeline, and reads further words of the key.
    # If set, this is shown the prepared entry in place of running the passes.
    inspect: Callable[..., None] | None = None

    @property
    def has_switches(self) -> bool:
        return self.gated is not None or self.probe is not None

    def replace(self, **changes: Any) -> "Settings":
        return dataclasses.replace(self, **changes)


def without_rounding(policy: Policy) -> Policy:
    """`policy`, with its matmuls and collectives left as they are written."""
    return dataclasses.replace(policy, matmul="off", collectives=False, narrow=())


def without_op_names(keep: tuple[str, ...]) -> tuple[str, ...]:
    """The entries that are patterns over scopes, and not identifiers like "matmul#3"."""
    return tuple(entry for entry in keep if not re.fullmatch(r"(matmul|conv)#\d+", entry))


class Mark(str):
    """It prints as the function's name, and equals only itself, to keep JAX's caches apart."""

    settings: Settings
    published: dict[int, Any]  # The reports that listeners have heard of, by id.
    warned: set[str]  # The codes of the warnings that have been raised.
    leaf_paths: list[tuple[Any, str]]  # `paths_before_flattening`, in the latest trace.

    def __new__(cls, text: str, settings: Settings) -> "Mark":
        mark = super().__new__(cls, text)
        mark.settings, mark.published, mark.warned = settings, {}, set()
        mark.leaf_paths = []
        return mark

    def better_names(self, jaxpr: Any) -> tuple[tuple[str, str], ...]:
        """Pairs like ("m.states[0][1]", "m['head']['kernel']"), for a closed jaxpr's arguments."""
        first = len(jaxpr.in_avals) - len(self.leaf_paths)
        shapes = [getattr(aval, "shape", ()) for aval in jaxpr.in_avals[first:]]
        if shapes != [shape for shape, _ in self.leaf_paths]:  # It is from another trace.
            return ()
        names = jaxpr.jaxpr.debug_info.safe_arg_names(len(jaxpr.in_avals))[first:]
        return tuple(
            (name, name.partition(".states")[0] + path)
            for name, (_, path) in zip(names, self.leaf_paths, strict=True)
            if path
        )

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    __hash__ = object.__hash__
