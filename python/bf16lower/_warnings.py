"""The warning about a result. Nothing here imports JAX."""

import sys
import traceback
import warnings


class PrecisionWarning(UserWarning):
    """A result is, or may be, further from f32's than bf16's ordinary error.

    Under `Policy(check="raise")`, a wrong result raises it as an exception.
    """

    __module__ = "bf16lower"


def warn(message: str) -> None:
    """Warn at the nearest line that is not ours or JAX's."""
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not frame.f_globals.get("__name__", "").startswith(("bf16lower.", "jax.")):
            break
        level += 1
    warnings.warn(message, PrecisionWarning, stacklevel=level)
