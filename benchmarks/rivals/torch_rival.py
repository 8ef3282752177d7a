"""PyTorch as a contestant. It has a process of its own, so that no thread pools are shared."""

import os
import pickle
import shutil
import subprocess
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.harness.timing import relative_error
from benchmarks.models.workloads import Workload
from bf16lower_passes.targets import HARDWARE, detect_target


class TorchRival:
    """`python` is an interpreter that has PyTorch. Without bf16 hardware it computes in f32."""

    def __init__(self, python: str, workload: Workload, compiles: bool) -> None:
        command = [
            os.path.abspath(shutil.which(python) or python),
            "-m",
            f"{__package__}.torch_process",
        ]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes)
        arrays = {"params": workload.params, "batch": workload.batch, "cache": workload.cache}
        job = jax.tree.map(np.asarray, arrays) | {
            "model": workload.model.__name__,
            "in_bf16": workload.in_bf16,
            "has_bf16": HARDWARE[detect_target(jax.default_backend())].has_bf16_dots,
            "compiles": compiles,
        }
        self._send(pickle.dumps(job))
        self.version, answer = pickle.load(self._process.stdout)
        if relative_error(np.array(answer), _first_answer(workload)) > 0.05:
            raise RuntimeError(f"PyTorch's {job['model']} is not the model that JAX runs")

    def __call__(self, calls: int) -> None:
        self._send(b"%d\n" % calls)
        if not self._process.stdout.readline():
            raise RuntimeError("PyTorch's process has ended")

    def close(self) -> None:
        self._process.communicate()

    def _send(self, data: bytes) -> None:
        self._process.stdin.write(data)
        self._process.stdin.flush()


def _first_answer(workload: Workload) -> Any:
    if workload.cache is None:
        return jax.jit(workload.model)(workload.params, *workload.batch)
    return jax.jit(workload.model)(workload.cache, workload.params, *workload.batch)[1]
