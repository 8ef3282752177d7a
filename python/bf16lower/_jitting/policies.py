"""The policy in force: the thread's innermost scope, or else the global one."""

import contextlib
import contextvars
from collections.abc import Iterator

from bf16lower_passes.policy import Policy, as_policy

_global = Policy()
_scoped: contextvars.ContextVar[Policy | None] = contextvars.ContextVar("policy", default=None)


def get_policy() -> Policy:
    """The policy that a decorator with none of its own would use now."""
    return _scoped.get() or _global


def set_policy(policy: Policy | str | None) -> None:
    """Set the policy for all threads, by itself or by name. None restores the default."""
    global _global
    _global = Policy() if policy is None else as_policy(policy)


def policy_scope(policy: Policy | str) -> contextlib.AbstractContextManager[Policy]:
    """Use `policy` in this thread until the `with` block ends. Scopes nest."""
    return _scope(as_policy(policy))


@contextlib.contextmanager
def _scope(policy: Policy) -> Iterator[Policy]:
    token = _scoped.set(policy)
    try:
        yield policy
    finally:
        _scoped.reset(token)
