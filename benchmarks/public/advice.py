"""Paste the report's first next step into each model's training, and measure what that saves.

Memory is that of the arrays which are alive, and the most that the process adds during a step. That
needs Linux and glibc.
"""

import argparse
import ctypes
import gc
import re
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import bf16lower
from benchmarks.harness import tables
from benchmarks.harness.once import in_new_process
from benchmarks.public.jobs import JOBS

MODELS = ["distilgpt2", "t5-small", "whisper-tiny", "u-net"]


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def train(name: str, code: str) -> tuple[int, Any]:
    """A step's bytes once `code` is pasted, and the report's first next step."""
    job = JOBS[name]()
    assert job.rate is not None
    names = {each: getattr(bf16lower, each) for each in bf16lower.__all__}
    names |= {"params": job.params, "fixed": job.fixed}
    names |= {"optimizer": optax.adamw(job.rate), "batch": job.batch(np.random.default_rng(0))}
    names["state"] = names["optimizer"].init(job.params)
    exec(code.replace("@", "precision_lower = "), names)
    step = names["precision_lower"](job.step(names["optimizer"]))
    *held, fixed, batch = (names.pop(each) for each in ("params", "state", "fixed", "batch"))
    advice = None if code else step.report(*held, fixed, batch).next_steps[0]
    for _ in range(2):  # These compile, and are checked.
        *held, _ = jax.block_until_ready(step(*held, fixed, batch))
    alive = sum(x.nbytes for x in jax.tree.leaves([held, fixed, batch]))
    time.sleep(2)  # XLA frees a call's arrays after it has returned.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts afresh.
    before = _status("VmRSS")
    jax.block_until_ready(step(*held, fixed, batch))
    return alive + _status("VmHWM") - before, advice


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="model", default=MODELS)
    rows, failed = [["model", "a step's MiB", "first next step", "said", "measured"]], []
    for name in parser.parse_args().models:
        before, advice = in_new_process(train, name, "")
        saved = before - in_new_process(train, name, advice.code)[0]
        sizes = [f"{size / 2**20:,.0f}" for size in (before, advice.bytes, saved)]
        tables.add(rows, name, sizes[0], f"`{advice.code}`", *sizes[1:])
        if not 1 / 2 <= saved / advice.bytes <= 2:
            failed.append(f"{name} saves what its report says, within a factor of two")
    tables.show(rows)
    return tables.exit_status(failed)


if __name__ == "__main__":
    raise SystemExit(main())
