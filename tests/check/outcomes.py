"""Run a program lowered and in f32, and say whether it is right, loud or silently wrong."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from bf16lower import Policy, PrecisionWarning, precision_lower
from support import BF16, error


def once(fun, *args):
    return fun(*args)


@dataclass
class Program:
    """`figure(got, want)` is the error that its user would care about, and `limit` its bound."""

    fun: Callable
    args: tuple
    figure: Callable = error
    limit: float = 0.05
    drive: Callable = once
    is_nested: bool = False

    def outcome(self, **fields):
        """Whether it is right, and what the warnings say."""
        wide = jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == BF16 else x, self.args)
        want = self.drive(jax.jit(self.fun), *wide)
        # A CPU may skip the roundings that a program wrote, unless told not to.
        strict = None if self.is_nested else {"xla_allow_excess_precision": False}
        self.lowered = precision_lower(
            self.fun, Policy(matmul="all", **{"check": "warn", **fields}), compiler_options=strict
        )
        with warnings.catch_warnings(record=True, action="always") as said:
            got = self.drive(self.lowered, *self.args)
        messages = [str(each.message) for each in said if each.category is PrecisionWarning]
        return bool(self.figure(got, want) <= self.limit), messages


def narrow(*trees):
    return jax.tree.map(lambda x: jnp.asarray(x).astype(BF16), trees)
