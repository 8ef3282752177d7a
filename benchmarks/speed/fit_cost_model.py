"""Fit the constants of `bf16lower_passes.transforms.precision.cost_model` to this CPU.

Each shape is timed in f32, and narrowed, with its casts. The best constants are those whose choices
lose the least time against always choosing the faster, where a slowdown counts threefold.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp

from benchmarks.harness import tables
from benchmarks.harness.timing import race
from bf16lower import Policy, precision_lower
from bf16lower_passes.ir.contraction import Extent
from bf16lower_passes.transforms.precision import cost_model

SHAPES = [
    *(Extent(1, m, k, k) for k in (128, 512, 2048) for m in (1, 8, 32, 64, 128, 256, 1024)),
    *(Extent(1, 4096, k, n) for k, n in ((16, 16), (64, 64), (32, 512), (512, 10), (512, 64))),
    *(Extent(64, m, k, m) for m, k in ((32, 32), (128, 64), (256, 64), (256, 128))),
]
SLOWDOWN_WEIGHT = 3


def speedup(size: Extent) -> float:
    batch = (size.batch,) * (size.batch > 1)
    operands = jnp.ones((*batch, size.m, size.k)), jnp.ones((*batch, size.k, size.n))
    ways = {
        "f32": jax.jit(jnp.matmul),
        "narrowed": precision_lower(jnp.matmul, Policy(matmul="all"), target="cpu-bf16"),
    }
    contestants = {name: functools.partial(fun, *operands) for name, fun in ways.items()}
    timings = race(contestants, calls=min(200, 1 + 2**30 // size.flops))
    return timings["narrowed"].speedup_over(timings["f32"])


def regret(speedups: dict[Extent, float], cast_cost: int, call_cost: int) -> float:
    total = 0.0
    for size, gain in speedups.items():
        if cost_model.repays_casts(size, cast_cost, call_cost):
            total += SLOWDOWN_WEIGHT * max(0, -math.log(gain))
        else:
            total += max(0, math.log(gain))
    return total


def main() -> None:
    speedups = {size: speedup(size) for size in SHAPES}
    current = cost_model.CAST_COST, cost_model.CALL_COST
    rows = [["batch × m × k × n", "speed when narrowed", "auto narrows it"]]
    for size, gain in speedups.items():
        choice = "yes" if cost_model.repays_casts(size, *current) else "no"
        rows.append([f"{size.batch} × {size.m} × {size.k} × {size.n}", f"{gain:.2f}×", choice])
    tables.show(rows)
    if max(speedups.values()) < 1.1:
        print("Narrowing never pays on this CPU, as the model assumes for the target cpu.")
        return
    grid = itertools.product(range(4, 257, 4), (2**power for power in range(16, 28)))
    best = min(grid, key=lambda constants: regret(speedups, *constants))
    for label, constants in (("Now", current), ("Best", best)):
        lost = regret(speedups, *constants)
        print(f"{label}: CAST_COST = {constants[0]}, CALL_COST = {constants[1]}, regret {lost:.2f}")


if __name__ == "__main__":
    main()
