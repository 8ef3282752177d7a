"""The native matmul against XLA's in f32, beside what its cost model says. None should lose."""

import functools
import sys

import jax
import numpy as np
from jax import lax

from benchmarks.harness import tables
from benchmarks.harness.timing import race
from bf16lower_kernels.native.costs import Costs
from bf16lower_kernels.native.instructions import this_cpu
from bf16lower_kernels.native.matmul import matmul
from bf16lower_passes.rewrites.native import FEWEST_FLOPS

SHAPES = [  # Batch, m, k and n.
    *((1, m, k, k) for k in (128, 512, 2048) for m in (32, 72, 128, 256, 1024)),
    *(
        (1, 8192, k, n)
        for k, n in ((16, 16), (64, 64), (32, 512), (512, 10), (512, 72), (100, 100))
    ),
    *((64, m, k, n) for m, k, n in ((32, 32, 32), (128, 64, 128), (128, 128, 64), (256, 128, 256))),
    (1, 64, 65536, 64),
    (1, 256, 256, 32768),
    (1, 256, 32768, 256),
]
LAYOUTS = {"x @ w": (2, 1), "g @ w.T": (2, 2), "x.T @ g": (1, 1)}  # The contracted axes.
NOISE = 0.9


def speedup(costs: Costs, shape: tuple[int, ...], contracted: tuple[int, int]) -> float:
    (batch, m, k, n), rng = shape, np.random.default_rng(0)
    operands = [
        jax.device_put(
            rng.standard_normal((batch, k, size) if axis == 1 else (batch, size, k), "f")
        )
        for axis, size in zip(contracted, (m, n), strict=True)
    ]
    axes = tuple(((0,), (3 - axis,), (axis,)) for axis in contracted)
    options = {"weights": 1 if contracted[0] == 2 else None, "instructions": costs.instructions}
    numbers = (contracted[:1], contracted[1:]), ((0,), (0,))
    ways = {
        "f32": jax.jit(functools.partial(lax.dot_general, dimension_numbers=numbers)),
        "native": jax.jit(functools.partial(matmul, axes=axes, dtype="f32", **options)),
    }
    contestants = {name: functools.partial(fun, *operands) for name, fun in ways.items()}
    timings = race(contestants, rounds=7, calls=min(100, 1 + 2**29 // (batch * m * k * n)))
    return timings["native"].speedup_over(timings["f32"])


def main() -> None:
    cpu = this_cpu()
    instructions = cpu.best(is_int16=False) or cpu.best(is_int16=True)
    if instructions is None:
        sys.exit("This CPU has no AVX2, and so no native kernels.")
    costs, losses = Costs(instructions, cpu.speed(instructions)), 0
    rows = [["batch × m × k × n", *LAYOUTS]]
    for shape in SHAPES:
        rows.append([" × ".join(map(str, shape))])
        for contracted in LAYOUTS.values():
            is_large, gain = 2 * np.prod(shape) >= FEWEST_FLOPS, speedup(costs, shape, contracted)
            is_chosen = is_large and costs.matmul_gains(*shape, is_turned=contracted[0] == 1)
            losses += is_chosen and gain < NOISE
            rows[-1].append(f"{gain:.2f}×" if is_chosen else f"({gain:.2f}×)")
    tables.show(rows, f"{instructions.name} on {cpu.family}. Those in brackets are left to XLA")
    if losses:
        sys.exit(f"{losses} of the chosen shapes lose to f32: fit native/costs.py to this CPU.")


if __name__ == "__main__":
    main()
