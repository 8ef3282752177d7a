"""Whether narrowing a contraction pays on a target. `benchmarks/fit_cost_model.py` fits it."""

import math

from bf16lower_passes.contraction import Extent
from bf16lower_passes.target import ACCELERATORS, Target

# On a CPU with bf16 dot instructions, in multiply-adds saved:
CAST_COST = 36  # of casting one element of an operand,
CALL_COST = 2**20  # and of launching the casts at all.


def reason_not_to_narrow(size: Extent, is_convolution: bool, target: Target) -> str:
    if target in ACCELERATORS:
        is_bound_by_memory = min(size.m, size.n) == 1
        return "casting costs more than a matrix × vector product" if is_bound_by_memory else ""
    if target == "cpu":
        return "this CPU has no bf16 dot instructions, so bf16 would be slower"
    if is_convolution:
        return "XLA's CPU convolutions are no faster in bf16"
    saved = math.prod((size.batch, size.m, size.k, size.n))
    spent = CAST_COST * size.batch * size.k * (size.m + size.n) + CALL_COST
    return "" if saved > spent else "it is too small or too thin to repay its casts on this CPU"
