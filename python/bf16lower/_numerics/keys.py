"""Rounding keys: two 32-bit words, from a step number or a PRNG key."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_WORD = 2**32
_REMEDY = "pass a step number from 0 up, or one PRNG key"


def step_words(step: int) -> np.ndarray:
    return np.array(divmod(step, _WORD), np.uint32)


def is_step(value: object) -> bool:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_integer and 0 <= int(value) < _WORD**2  # type: ignore[call-overload]


def key_words(key: Any) -> Any:
    """`key` as uint32[2]. A step number gives the same words as a Python int or as an array."""
    if is_step(key):
        return step_words(int(key))
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"A rounding key cannot be {key!r}; {_REMEDY}.")
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        if key.shape == ():
            return _fold_words(jax.random.key_data(key))
    elif key.shape == (2,) and key.dtype == np.uint32:
        return key
    elif key.shape == () and jnp.issubdtype(key.dtype, np.integer):
        return key_words(int(key)) if isinstance(key, np.ndarray) else _split_step(key)
    raise TypeError(f"A rounding key cannot be {key.dtype}{list(key.shape)}; {_REMEDY}.")


@jax.jit
def _split_step(step: jax.Array) -> jax.Array:
    high = step >> 32 if step.dtype.itemsize > 4 else jnp.zeros_like(step)
    return jnp.stack([high, step]).astype(np.uint32)


@jax.jit
def _fold_words(words: jax.Array) -> jax.Array:
    pairs = jnp.pad(words, (0, words.size % 2)).reshape(-1, 2)
    weights = jnp.arange(1, 4 * len(pairs), 4, dtype=np.uint32)[:, None]
    return jnp.sum(pairs * weights * weights, axis=0, dtype=np.uint32)
