"""Give the CPU a fused kernel, and run programs through it."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from bf16lower import Policy, precision_lower
from bf16lower_kernels import attention as kernels
from bf16lower_kernels.attention import cudnn, plain
from bf16lower_kernels.native.instructions import this_cpu
from bf16lower_passes.targets import HARDWARE, AttentionTiles, FusedAttention
from support import error, normal

ALL = Policy(matmul="all", check="off")


def give_the_cpu(monkeypatch, kernel, **limits):
    name = f"{kernel.__module__}.{kernel.__name__}"
    fused = FusedAttention(name, "a kernel", "cpu", 1, True, shortest=32)
    tiles = AttentionTiles(shortest=40, fewest_scores=1, rows=24, elements=3072)
    changes = {"fused_attention": dataclasses.replace(fused, **limits), "attention_tiles": tiles}
    monkeypatch.setitem(kernels.KERNELS, name, kernel)
    for target in ("cpu", "cpu-bf16"):
        monkeypatch.setitem(HARDWARE, target, dataclasses.replace(HARDWARE[target], **changes))


def give_the_cpu_our_own(monkeypatch):
    """In bf16 on any CPU with AVX2, and at any size."""
    isa = this_cpu().best(is_int16=False) or this_cpu().best(is_int16=True)
    if isa is None:
        pytest.skip("the native kernels need AVX2")
    isa = isa.in_floats() if isa.is_int16 else isa
    give_the_cpu(monkeypatch, plain.attend, has_segments=True, instructions=isa)


def like_cudnn(*args, **options):
    """Our call of cuDNN, with ordinary ops behind it that give NaN for a row with no key."""
    library = jax.nn.dot_product_attention

    def attend(q, k, v, bias, mask, implementation, **others):
        if mask is not None:
            bias = jnp.where(mask, 0, -jnp.inf)
        if bias is not None:
            bias = jnp.where(bias.max(-1, keepdims=True) < -80, jnp.nan, bias)
        return library(*(x.astype("float32") for x in (q, k, v)), bias, **others).astype(q.dtype)

    with mock.patch.object(jax.nn, "dot_product_attention", attend):
        return cudnn.attend(*args, **options)


def arguments(batch=2, length=48, heads=4, size=8):
    return [normal(batch, length, heads, size, seed=seed) for seed in range(3)]


def lines(lowered, *args):
    found = lowered.report(*args).decisions
    return [d for d in found if d.stage == "bf16-attention" and d.code != "native-kernel"]


def assert_close(got, want):
    for mine, right in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert error(mine, right) < 0.02


def assert_fused_and_close(fun, *args, given=None):
    lowered, given = precision_lower(fun, ALL, state=()), given or args
    found = lines(lowered, *given)
    assert {line.code for line in found} == {"attention-fused"}, [line.reason for line in found]
    assert_close(lowered(*given), jax.jit(fun)(*args))
    return lowered
