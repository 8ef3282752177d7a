"""What the decorator adds to `jax.jit` in each call, in a loop that does not wait for results."""

import statistics

import jax
import jax.numpy as jnp

from benchmarks.harness import tables
from benchmarks.harness.timing import race, with_state
from bf16lower import precision_lower

MOST_MICROSECONDS = {"float32": 6, "bfloat16": 12}


def main() -> int:
    rows, failed = [["state", "jax.jit", "precision_lower", "cost"]], []
    for dtype, most in MOST_MICROSECONDS.items():
        state, jits = (jnp.ones(8, dtype),), (jax.jit, precision_lower)
        contestants = {jit.__name__: with_state(jit(lambda w: w + 0.001), state) for jit in jits}
        plain, lowered = race(contestants, rounds=61, calls=2000).values()
        pairs = zip(lowered.seconds, plain.seconds, strict=True)
        added = 1e6 * statistics.median(ours - theirs for ours, theirs in pairs)
        rows.append([dtype, str(plain), str(lowered), f"{added:+.1f} µs"])
        failed += [f"{dtype}: a call costs at most {most} µs more"] * (added > most)
    tables.show(rows)
    return tables.exit_status(failed)


if __name__ == "__main__":
    raise SystemExit(main())
