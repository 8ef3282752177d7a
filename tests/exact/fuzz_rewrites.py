"""Compare small odd programs with `jax.jit`, under thresholds so low that they are rewritten.

    python tests/exact/fuzz_rewrites.py --count 5000

Each failure is shrunk, and printed as a `Case` that `fault_of` takes.
"""

import argparse
import contextlib
import dataclasses
import os
import sys
import warnings
from collections import Counter
from unittest import mock

if __name__ == "__main__":
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # LLVM's. XLA's own still run.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")

import jax
import numpy as np
from odd_programs import Case, program, random_case

from bf16lower import Policy, precision_lower
from bf16lower._lowering.outermost import record_of
from bf16lower_passes.exact import Rewrite
from bf16lower_passes.targets import HARDWARE, AttentionTiles

TOLERANCE = 1e-4
# A difference is only noise if jax.jit moves a tenth as far, from inputs with other last bits.
BEYOND_NOISE, PERTURBATIONS = 10, 6
REFUSED = "programs that jax.jit cannot compile"
THRESHOLDS = {
    "analysis.memory.budget._SMALLEST_BYTES": 0,
    "transforms.attention.attention._FEWEST_ROWS": 2,
    "transforms.memory.tape._SMALLEST_BYTES": 16,
    "transforms.cpu.legalize_cpu._FEWEST_TABLE_USES": 0,
    "transforms.cpu.legalize_cpu._SMALLEST_TABLE": 0,
    "transforms.cpu.pooling._FEWEST_ELEMENTS": 0,
    "transforms.cpu.sums._FEWEST_ELEMENTS": 0,
    "transforms.cpu.sums._FEWEST_TERMS": 2,
    "transforms.cpu.legalize_cpu._SMALLEST_SWAPPED": 0,
    "transforms.memory.shrink_layers._SMALLEST_COPY": 0,
    "transforms.memory.shrink_layers._SLICE_BYTES": 2048,
    "transforms.memory.shrink_layers._FEWEST_ROWS": 2,
    "transforms.memory.tile_logits.FEWEST_LOGITS": 0,
    "transforms.memory.tile_logits._FEWEST_ROWS": 1,
    "transforms.memory.tile_logits._SLICE_ELEMENTS": 12,
}


@contextlib.contextmanager
def low_thresholds():
    tiles = AttentionTiles(shortest=8, fewest_scores=0, rows=4, elements=256)
    small = {"tile_rows": 3, "fewest_tile_rows": 1, "attention_tiles": tiles}
    hardware = {name: dataclasses.replace(each, **small) for name, each in HARDWARE.items()}
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.dict(HARDWARE, hardware))
        for name, value in THRESHOLDS.items():
            patches.enter_context(mock.patch(f"bf16lower_passes.{name}", value))
        yield


def distance(got, want):
    """The largest error, against the largest value. Infinite if a NaN or an infinity is new."""
    got, want = (np.asarray(each).astype(np.float64) for each in (got, want))
    is_finite = np.isfinite(want)
    if not np.isfinite(got[is_finite]).all():
        return np.inf
    gap = np.abs(got[is_finite] - want[is_finite]).max(initial=0)
    return gap and gap / max(np.abs(want[is_finite]).max(), 1e-45)


def distances(got, want):
    return np.array(jax.tree.leaves(jax.tree.map(distance, got, want)))


def perturbed(array, seed):
    """Whole numbers stay, so that a tie is still a tie."""
    if array.dtype != np.float32:
        return array
    x = np.asarray(array)
    moved = x * (1 + np.random.default_rng(seed).uniform(-1, 1, x.shape).astype(x.dtype) / 2**21)
    moved = np.where(x == np.round(x), x, moved)
    return jax.device_put(moved, array.sharding) if isinstance(array, jax.Array) else moved


def is_as_written(got, fun, args):
    """Whether it is what one device gives op by op, NaNs included. XLA has faults of its own: in
    jaxlib 0.10.2, its partitioner gets some convolutions' gradients wrong."""
    with jax.disable_jit():
        want = fun(*(jax.numpy.asarray(np.asarray(each)) for each in args))
    return max(*distances(got, want), *distances(want, got)) <= TOLERANCE


def fault_of(case, tally=None):
    """What is wrong, or "". `tally` counts the rewrites that fire."""
    tally = Counter() if tally is None else tally
    fun, args = program(case)
    try:
        plain = jax.jit(fun).lower(*args).compile()
    except jax.errors.JaxRuntimeError:
        tally[REFUSED] += 1
        return ""
    want, budget = plain(*args), case.budget
    if not isinstance(budget, str):
        used = plain.memory_analysis()
        held = used.argument_size_in_bytes + used.output_size_in_bytes
        budget = held + int(budget * used.temp_size_in_bytes)
    policy = Policy(matmul="off", check="off", convolution="onednn", memory_budget=budget)
    has_wire = case.region == "collectives"
    policy = dataclasses.replace(policy, collectives=has_wire, min_collective_bytes=0)
    policy = dataclasses.replace(policy, narrow=["*wire*"] * has_wire)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "bf16lower cannot lower")
        warnings.filterwarnings("ignore", ".*cannot be met")
        try:
            decorated = precision_lower(fun, policy, target=case.target, state=())
            lowered = decorated.lower(*args)
            got = jax.block_until_ready(lowered.compile()(*args))
        except Exception as error:
            return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    changes = record_of(lowered, None).changes
    tally.update(changes.rewrites)
    if not (changes.are_exact or has_wire or case.region == "stored_weights"):
        return "an edit belongs to no exact rewrite"
    errors = distances(got, want)
    if (errors > TOLERANCE).any():
        for seed in range(PERTURBATIONS):
            noise = distances(plain(*(perturbed(each, seed) for each in args)), want)
            errors[errors <= BEYOND_NOISE * noise] = 0
        if (errors > TOLERANCE).any():
            hint = ", but is what the program gives op by op" * bool(is_as_written(got, fun, args))
            return f"result {errors.argmax()} is off by {errors.max():.2g}{hint}"
        tally["differences that jax.jit shows too, from perturbed inputs"] += 1
    return ""


def simpler_cases(case):
    for number in range(len(case.steps)):
        yield dataclasses.replace(case, steps=case.steps[:number] + case.steps[number + 1 :])
    for field in dataclasses.fields(Case)[3:]:
        if getattr(case, field.name) != field.default:
            yield dataclasses.replace(case, **{field.name: field.default})


def shrunk(case):
    """A case that fails too, and that no single change makes simpler."""
    while smaller := next(filter(fault_of, simpler_cases(case)), None):
        case = smaller
    return case


def failures(seeds, tally):
    """Each with what is wrong, as a line to show."""
    with low_thresholds():
        for seed in seeds:
            if fault_of(case := random_case(seed), tally):
                case = shrunk(case)
                yield f"{case}: {fault_of(case)}"
            if seed % 50 == 49:
                jax.clear_caches()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    tally, count = Counter(dict.fromkeys(Rewrite, 0)), 0
    for failure in failures(range(options.first, options.first + options.count), tally):
        print(failure, flush=True)
        count += 1
    for name, programs in tally.most_common():
        print(f"{programs:6}  {name}")
    print(f"{options.count - count - tally[REFUSED]} passed, {count} failed")
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main())
