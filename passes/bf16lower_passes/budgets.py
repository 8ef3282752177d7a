"""Read a memory budget, and write a size."""

import math
import numbers
import re
from collections.abc import Sequence
from typing import Literal

Budget = int | Literal["auto", "min", "off"]

_SIZE = re.compile(r"\s*([0-9]{1,19}(?:\.[0-9]*)?(?:e[0-9]{1,2})?)\s*(?:([kmgt])(i?b|i)?|b)?\s*")


def as_budget(given: object, name: str) -> Budget:
    """Raises a `ValueError` that calls it `name`. "GB" is 10⁹ bytes, and "GiB" or "G" is 2³⁰."""
    size: object = given
    if isinstance(given, str):
        if given in ("auto", "min", "off"):
            return given  # type: ignore[return-value]
        if parts := _SIZE.fullmatch(given.lower()):
            base = 1000 if parts[3] == "b" else 1024
            size = float(parts[1]) * base ** " kmgt".index(parts[2] or " ")
    if isinstance(size, numbers.Real) and not isinstance(size, bool) and 1 <= size < math.inf:  # type: ignore[operator]
        return math.floor(size)
    raise ValueError(
        f"{name} cannot be {given!r}; use a size like '12GiB', a number of bytes, "
        "'auto', 'min' or 'off'."
    )


def byte_size(count: int) -> str:
    return scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def scaled(count: int, base: int, units: Sequence[str]) -> str:
    power = max((n for n in range(len(units)) if abs(count) >= base**n), default=0)
    return f"{count / base**power:.1f} {units[power]}" if power else f"{count} {units[0]}"
