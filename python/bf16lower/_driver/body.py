"""A function's traced body, and what the passes need to know about the call."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from bf16lower._driver import compat
from bf16lower._driver.policies import get_policy
from bf16lower_passes.policy import Policy
from bf16lower_passes.targets import Target

# While a body is traced: the policy that was in force outside. It is part of the key of JAX's
# trace caches, which keeps our traces apart from everyone else's.
enclosing_policy = jax.make_user_context(None)
compat.guard_constant_folding(
    lambda dtype: enclosing_policy.value is not None and dtype == jnp.bfloat16
)


@dataclass(frozen=True)
class Operand:
    path: str = ""
    is_donated: bool = False
    is_state: bool = False
    is_scalar: bool = False  # Before any vmap.


@dataclass(frozen=True, repr=False)
class Call:
    """The primitive's parameters, other than its body."""

    name: str
    policy: Policy
    target: Target | None = None
    seed: int = 0
    # With "given", the primitive has one more operand than the body: the key.
    key: Literal["given", "missing", "outer"] = "missing"
    detects_state: bool = True  # Otherwise the operands say which is state.
    operands: tuple[Operand, ...] = ()
    result_paths: tuple[str, ...] = ()
    lanes: int = 0
    manual_axes: tuple[str, ...] = ()
    id_prefix: str = ""
    gated: tuple[str, ...] | None = None  # Ops that further words of the key switch to bf16.
    # If set, this is shown the module, the passes and the caller in place of running the passes.
    inspect: Callable[..., None] | None = None

    def __repr__(self) -> str:
        return f"{self.name}, {self.policy}"

    def replace(self, **changes: Any) -> "Call":
        return dataclasses.replace(self, **changes)

    @property
    def state(self) -> tuple[int, ...] | None:
        if self.detects_state:
            return None
        return tuple(index for index, operand in enumerate(self.operands) if operand.is_state)


def is_bf16(aval: Any) -> bool:
    return bool(getattr(aval, "dtype", None) == jnp.bfloat16)


def may_round(body: Any, call: Call) -> bool:
    """Whether the passes could need a key. Only they know for sure."""
    if call.policy.rounding != "auto" or call.gated is not None:
        return call.policy.rounding == "stochastic" or call.gated is not None
    if call.state == ():
        return False
    held = [aval for aval in body.in_avals if is_bf16(aval)]
    shapes = {aval.shape for aval in body.out_avals if is_bf16(aval)}
    return any(aval.shape in shapes or isinstance(aval, jax.ref.AbstractRef) for aval in held)


def run_body(body: Any, *operands: Any) -> list[Any]:
    return list(jaxpr_as_fun(body)(*operands))


def trace_flat(fun: Callable[..., Sequence[Any]], *operands: Any) -> Any:
    """The closed jaxpr of a function that closes over no tracer, with exact constants."""
    with exact_constants():
        return jax.make_jaxpr(lambda *values: list(fun(*values)))(*operands)


def exact_constants() -> contextlib.AbstractContextManager[Any]:
    return enclosing_policy(get_policy())  # type: ignore[no-any-return]
