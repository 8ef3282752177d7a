"""Measure what happens once, such as a first call. Nothing here imports JAX."""

import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Its result, and its seconds."""
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


def peak_bytes() -> int:
    import resource  # Windows has none.

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    """A process's peak memory never falls, and a child inherits it, so this one stays small."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()
