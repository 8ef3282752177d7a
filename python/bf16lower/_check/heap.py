"""Keep what a compile or a reference has freed from counting towards the call's peak memory."""

import contextlib
import ctypes
import platform
import time
from collections.abc import Iterator

_FEWEST_SECONDS = 0.25  # A quicker compile leaves little, and a trim walks the whole heap.


@contextlib.contextmanager
def returning_memory() -> Iterator[None]:
    """XLA frees hundreds of MiB in small pieces, which glibc holds, and cannot use for arrays."""
    start = time.perf_counter()
    yield
    if time.perf_counter() - start > _FEWEST_SECONDS and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
