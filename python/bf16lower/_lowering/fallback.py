"""The warning that a function runs as `jax.jit` runs it, through a fault of ours."""

import re
import warnings

from bf16lower_passes.decisions import Decision

STAGE = "precision_lower"


def warn_of_fallback(name: str, cause: BaseException | str) -> Decision:
    if isinstance(cause, BaseException):
        text = " ".join(str(cause).split())
        # MLIR puts a long location first, and the fault after it.
        text = re.sub(r'"[^"]*"\(callsite\(.*?\): ', "", text)
        cause = f"{type(cause).__name__}: {text[:200]}"
    reason = (
        f"bf16lower cannot lower {name} ({cause}), so it runs as jax.jit runs it, with no bf16 "
        "matmuls, f32 softmax or stochastic rounding"
    )
    remedy = "upgrade bf16lower, or report this as a bug"
    warnings.warn(f"{reason}; {remedy}.", stacklevel=2)
    return Decision(STAGE, "warning", "", reason, remedy, code="fallback")
