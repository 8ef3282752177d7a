"""Trace or try a kernel apart from the user's program."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def call_apart(function: Callable[..., T], *arguments: Any) -> T:
    """A thread of its own is free of the mesh, the flags and the trace that the user is in."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def cause_of(error: Exception) -> str:
    """Short enough for a sentence of the report."""
    return str(error).strip().partition("\n")[0].rstrip(".")[:200]
