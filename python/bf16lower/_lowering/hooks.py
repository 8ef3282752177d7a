"""Put our lowering into JAX, once. A jit with no mark goes through it untouched."""

import functools
import threading
from typing import Any

import jax
import jax.numpy as jnp

from bf16lower import _compat

# While a decorated body is traced: the policy that was in force outside. It is part of the key of
# JAX's trace caches, which keeps our traces apart from everyone else's.
enclosing_policy = jax.make_user_context(None)

# By id. Later transforms trace a body again, outside that context, with these very objects.
_exact_constants: dict[int, Any] = {}

_installing = threading.Lock()  # A second thread would find JAX's functions half wrapped.


def install() -> Exception | None:
    """Returns what went wrong, if this JAX is not one that we can follow."""
    with _installing:
        return _install()


@functools.cache
def _install() -> Exception | None:
    try:
        from bf16lower._lowering import nested, outermost, tags

        _compat.require_private_names()
        tags.register_rules()
        _compat.wrap_outermost_lowering(outermost.lower_outermost)
        _compat.wrap_nested_lowering(nested.lower_nested)
        _compat.guard_constant_folding(_stays_exact)
    except Exception as error:
        return error
    return None


def _stays_exact(constant: Any, dtype: Any) -> bool:
    """JAX would round a decay rate of 0.999 to 1 before the passes saw it."""
    if dtype != jnp.bfloat16:
        return False
    if enclosing_policy.value is not None and not getattr(constant, "shape", ()):
        _exact_constants[id(constant)] = constant
    return id(constant) in _exact_constants
