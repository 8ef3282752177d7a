"""Notice real work that JAX compiles without our passes, such as a matmul outside any jit."""

import math
import os
import sys
import traceback
import weakref
from typing import Any

from bf16lower._lowering.marks import MarkedName

# Of one program's matmuls and convolutions: about a millisecond of a CPU's time.
REAL_WORK_FLOPS = 10**8


class Escapes:
    """Hears of each program that has no mark."""

    def __init__(self) -> None:
        self.flops: dict[str, int] = {}  # Of the largest program, by its name and its caller.
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()  # One with effects comes in each call.

    def note(self, name: str, jaxpr: Any) -> None:
        if jaxpr not in self._seen:
            self._seen.add(jaxpr)
            if (flops := _unlowered_flops(jaxpr)) >= REAL_WORK_FLOPS and (line := _callers_line()):
                label = f"{name} at {line}"
                self.flops[label] = max(flops, self.flops.get(label, 0))


def _unlowered_flops(jaxpr: Any) -> int:
    """A `while_loop` counts as one trip."""
    from jax.extend.core import jaxprs_in_params

    total, pending = 0, [(jaxpr, 1)]
    while pending:
        body, trips = pending.pop()
        for equation in body.eqns:
            params = equation.params
            total += 2 * trips * _multiplications(equation)
            if not isinstance(params.get("name"), MarkedName):
                inner = trips * params["length"] if equation.primitive.name == "scan" else trips
                pending += [(each, inner) for each in jaxprs_in_params(params)]
    return total


def _multiplications(equation: Any) -> int:
    if equation.primitive.name == "dot_general":
        (_, axes), _ = equation.params["dimension_numbers"]
    elif equation.primitive.name == "conv_general_dilated":
        _, *axes = equation.params["dimension_numbers"].rhs_spec
    else:
        return 0
    weights, result = equation.invars[1].aval.shape, equation.outvars[0].aval.shape
    count = math.prod((*result, *(weights[axis] for axis in axes)))
    return count if isinstance(count, int) else 0  # An export's sizes may be symbols.


def _callers_line() -> str | None:
    """The nearest that is not JAX's. None if the work is our own, like a kernel's trial."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        package = (frame.f_globals.get("__name__") or "").partition(".")[0]
        if package not in ("jax", "jaxlib", "bf16lower"):
            file = os.path.basename(frame.f_code.co_filename)
            return None if package.startswith("bf16lower_") else f"{file}:{line}"
    return None
