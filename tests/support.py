"""What several test files share."""

import os
import platform
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bf16lower import Policy, precision_lower

ALL = Policy(matmul="all")
WARN = Policy(matmul="all", check="warn")
BF16 = jnp.bfloat16
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is for x86")


def normal(*shape, seed=0, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape).astype(dtype))


def f64(x):
    return np.asarray(x).astype(np.float64)


def error(actual, expected):
    """The relative L2 error, over all leaves together."""
    a, b = (
        np.concatenate([f64(x).ravel() for x in jax.tree.leaves(t)]) for t in (actual, expected)
    )
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def same_bits(one, other):
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    return all(
        a.dtype == b.dtype and np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in pairs
    )


def gpu_text(fun, *args, policy=None, **options):
    return precision_lower(fun, policy, target="gpu", **options).lower(*args).as_text()


def dot_operands(text):
    """The dtype of each matmul's or convolution's left operand."""
    return re.findall(r"stablehlo\.(?:dot_general|convolution).* : \(tensor<(?:\w+x)?(\w+)>", text)


def decisions(report, action):
    return [decision for decision in report.decisions if decision.action == action]


def said_by_two_processes(script, devices):
    """What each prints after "said". `script` gets its number and a port on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    options = {"stdout": subprocess.PIPE, "text": True}
    options["env"] = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    workers = [subprocess.Popen([sys.executable, "-c", script, n, port], **options) for n in "01"]
    try:
        return [worker.communicate(timeout=200)[0].partition("said")[2] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
