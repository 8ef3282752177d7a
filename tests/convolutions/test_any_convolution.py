"""Random convolutions and both their gradients, through oneDNN, against jax.jit."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from bf16lower import Policy, precision_lower
from support import BF16, error, normal, on_x86

pytestmark = [on_x86, pytest.mark.onednn]
SEEDS = int(os.getenv("CONVOLUTION_SEEDS", 60))
EXACT = Policy(matmul="off", convolution="onednn", check="off")


def random_layer(seed):
    """A convolution with its gradients, and their operands."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rank = pick(1, 2, 2, 3)
    groups, inputs, outputs = pick(
        (1, 1, 1),
        *[(1, 5, 7), (1, 16, 1), (1, 1, 18)] * 2,
        (1, 16, 32),
        (6, 1, 1),
        (17, 1, 1),
        (3, 1, 2),
        (4, 4, 4),
        (2, 3, 5),
    )
    batch, by_batch = pick(1, 2, 3, 9), groups > 1 and pick(False, False, False, True)
    is_pointwise, is_transposed, spans = pick(*[False] * 5, True), pick(False, False, True), []
    while len(spans) < rank:
        size, taps = pick(1, 2, 5, 8, 8, 12, 40 if rank == 1 else 9), pick(1, 2, 3, 3, 4)
        taps = 1 if is_pointwise else taps
        stride, dilation = pick(1, 1, 1, 2, 3), pick(1, 1, 1, 2, 3)
        gap = pick(1, 2, 2, 3) if is_transposed else 1
        padding = pick((0, 0), (taps // 2,) * 2, tuple(rng.integers(-2, 5, 2).tolist()))
        length = (size - 1) * gap + 1
        if min(length + sum(padding), length + min(padding)) > (taps - 1) * dilation:
            spans.append((size, taps, stride, padding, gap, dilation))
    sizes, taps, *window = zip(*spans, strict=True)
    usual = [(0, rank + 1, *range(1, rank + 1)), tuple(range(rank + 2))]
    orders = [pick(*usual, tuple(rng.permutation(rank + 2).tolist())) for _ in range(3)]

    def operand(order, *shape):
        return normal(*np.array(shape)[np.argsort(order)], seed=seed + shape[0])

    def layer(x, w):
        counts = (1, groups) if by_batch else (groups, 1)
        return lax.conv_general_dilated(x, w, *window, lax.ConvDimensionNumbers(*orders), *counts)

    def with_gradients(x, w, cotangent):
        y, backward = jax.vjp(layer, x, w)
        return y, *backward(cotangent)

    leading = (batch * groups, inputs) if by_batch else (batch, groups * inputs)
    x, w = operand(orders[0], *leading, *sizes), operand(orders[1], groups * outputs, inputs, *taps)
    return with_gradients, (x, w, normal(*jax.eval_shape(layer, x, w).shape, seed=seed + 99))


def assert_close(got, want, tolerance):
    for ours, theirs in zip(got, want, strict=True):
        assert (
            error(ours, theirs) < tolerance
            if np.asarray(theirs).any()
            else not np.asarray(ours).any()
        )


def check_f32(seed):
    fun, args = random_layer(seed)
    lowered = precision_lower(fun, EXACT).lower(*args)
    assert "stablehlo.convolution" not in lowered.as_text()
    assert_close(lowered.compile()(*args), jax.jit(fun)(*args), 1e-5)


def check_bf16(seed):
    """Operands that bf16 holds exactly leave only the order of the sums to differ."""
    fun, args = random_layer(seed)
    args = [np.asarray(array).astype(BF16).astype(jnp.float32) for array in args]
    policy = Policy(matmul="all", convolution="onednn", check="off")
    assert_close(precision_lower(fun, policy, target="cpu-bf16")(*args), jax.jit(fun)(*args), 1e-5)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.slow
def test_f32_operands(seed):
    check_f32(seed)


@pytest.mark.parametrize("seed", range(1000, 1000 + SEEDS // 2))
@pytest.mark.slow
def test_bf16_operands(seed):
    check_bf16(seed)


@pytest.mark.slow
def test_a_cpu_without_avx512():
    """bf16 operands would end the process there."""
    seeds = range(2000, 2000 + SEEDS // 5)
    script = f"from {__name__} import *\nfor seed in {seeds}: check_f32(seed), check_bf16(seed)"
    environment = {"ONEDNN_MAX_CPU_ISA": "AVX2", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-W", "error:bf16lower", "-c", script]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
