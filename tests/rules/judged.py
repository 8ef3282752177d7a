"""Run a function lowered and in f32. The check is off, so a rule alone must get it right."""

import jax
import jax.numpy as jnp
import numpy as np

from bf16lower import Policy, precision_lower
from support import BF16, f64

F32 = jnp.float32


def lowered(fun, **fields):
    """A CPU may skip the roundings that a program wrote, unless told not to."""
    strict = {"xla_allow_excess_precision": False}
    policy = Policy(matmul="all", check="off", **fields)
    return precision_lower(fun, policy, compiler_options=strict)


def both(fun, *args, **fields):
    """The lowered result, and that of `jax.jit` with the bf16 arguments in f32."""
    wide = jax.tree.map(lambda x: x.astype(F32) if x.dtype == BF16 else x, args)
    return lowered(fun, **fields)(*args), jax.jit(fun)(*wide)


def worst(got, want):
    return np.abs(f64(got) - f64(want)).max()


def uniform(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).random(shape, np.float32))


def unit(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)
