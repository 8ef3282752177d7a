"""The step counter, and its rounding keys on the device.

Sending a key from the host in each call would cost more than all else that the decorator adds. So
a key is the sum of two arrays that are there already: a base, which changes every `_BLOCK` steps,
and an offset from a table that all functions share.
"""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding

from bf16lower._numerics.keys import is_step, key_words

_BLOCK = 256

Key = tuple[Any, Any]  # Two arrays of 32-bit words, to be added.
Placement = Sharding | None  # None leaves a key uncommitted, on the default device.


class Counter:
    """The step number of a function's next call."""

    def __init__(self, step: int = 0) -> None:
        self.step = step
        self.lock = threading.Lock()

    def __reduce__(self) -> Any:
        return Counter, (self.step,)

    def count(self, call: Callable[[Any, Any, Any], Any], key: Any, args: Any, kwargs: Any) -> Any:
        """`call(key, args, kwargs)`, with the next step if `key` is None."""
        if key is not None:
            return call(key, args, kwargs)
        with self.lock:
            step = self.step
            self.step = step + 1
        try:
            return call(step, args, kwargs)
        except BaseException:
            self.give_back(step)
            raise

    def give_back(self, step: int) -> None:
        """For a call that raised. If another thread has gone on since, the step is skipped."""
        with self.lock:
            self.step -= self.step == step + 1

    def set(self, step: Any) -> None:
        is_array = isinstance(step, jax.Array | np.ndarray) and step.shape == ()
        number = step.item() if is_array else step
        if not is_step(number):
            raise ValueError(f"rounding_step cannot be {step!r}; use a whole number from 0 up.")
        with self.lock:
            self.step = int(number)


def key_of(given: Any, placement: Placement) -> Key:
    """For a step number, or a PRNG key from the user."""
    if type(given) is int and given >= 0:
        offset = given % _BLOCK
        return _base(given - offset, placement), _offset(offset, placement)
    if is_step(given):
        return key_of(int(given), placement)
    return key_words(given), _offset(0, placement)


def traced_key(given: Any) -> Key:
    """The rounding key of a call under a transform, where nothing is to be put on a device."""
    words = key_words(given)
    return words, np.zeros(words.shape, np.uint32)


def abstract_key(placement: Placement) -> Key:
    words = jax.ShapeDtypeStruct((2,), np.uint32, sharding=placement)
    return words, words


def placement_beside(trees: Iterable[Any]) -> Placement:
    """Where a key must be, for a call with these arguments and shardings to move nothing."""
    for leaf in jax.tree.leaves(list(trees)):
        sharding = leaf if isinstance(leaf, Sharding) else getattr(leaf, "sharding", None)
        if isinstance(sharding, NamedSharding):
            if isinstance(sharding.mesh, Mesh):  # An abstract one has no devices.
                return NamedSharding(sharding.mesh, jax.P())
        elif isinstance(sharding, Sharding) and getattr(leaf, "committed", True):
            devices: Any = sharding.device_set
            device, *others = devices
            if not others and device != jax.local_devices()[0]:
                return sharding.with_memory_kind(device.default_memory().kind)
    mesh = jax.sharding.get_mesh()
    return None if mesh.empty else NamedSharding(mesh, jax.P())


def _on_device(step: int, placement: Placement) -> jax.Array:
    words = key_words(step)
    with jax.transfer_guard("allow"), jax.set_mesh(None):
        if placement is None:
            return jax.device_put(words)  # type: ignore[no-any-return]
        # Unlike device_put, this does not wait for the other processes.
        return jax.make_array_from_callback(words.shape, placement, lambda _: words)


_base = functools.lru_cache(maxsize=256)(_on_device)
_offset = functools.lru_cache(maxsize=16 * _BLOCK)(_on_device)
