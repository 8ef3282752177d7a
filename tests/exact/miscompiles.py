"""Faults to put into the rewrites, each with a program of full size that it spoils."""

import contextlib
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bf16lower_passes.exact import Rewrite
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.rewrites.tiling.splitting import source_splits
from support import normal

QKV = tuple(normal(4, 1024, 8, seed=seed) for seed in range(3))
IMAGES, KERNEL = normal(4, 16, 64, 64), normal(16, 16, 3, 3, seed=1) / 12


class Miscompile(NamedTuple):
    rewrite: Rewrite
    name: str  # Of what is replaced.
    replacement: object
    fun: object
    args: tuple

    @contextlib.contextmanager
    def present(self):
        with mock.patch(f"bf16lower_passes.{self.name}", self.replacement):
            yield


def convolve(x, w):
    return lax.conv(x, w, (1, 1), "SAME")


def last_query_dropped(q, k, v):
    return jax.nn.softmax(q @ k.mT)[:, :-1] @ v


def product_of_weights(q, k, v):
    a, b, c = (jax.nn.softmax(x @ y.mT) for x, y in ((q, k), (k, v), (v, q)))
    return a @ v + b @ q + c @ k, (1 + (a + b + c)).prod(-1)


def norm_that_avoids_overflow(x, w):
    y = convolve(x, w)
    return jnp.abs(y).max() * jnp.sqrt(jnp.sum((y / jnp.abs(y).max()) ** 2))


def pooled_over_channels(x, w):
    window = (1, 2, 2, 2)
    return lax.reduce_window(convolve(x, w), -np.inf, lax.max, window, window, "VALID").sum()


MISCOMPILES = {
    "a slice that shortens the cut axis": Miscompile(
        Rewrite.ATTENTION_TILES,
        "rewrites.tiling.region.step_splits",
        source_splits,
        last_query_dropped,
        QKV,
    ),
    "a product taken for a sum": Miscompile(
        Rewrite.BIAS_SUMS,
        "transforms.attention.preparation.is_plain_sum",
        lambda node: node.name == "reduce" and node.role is Role.SUM,
        product_of_weights,
        QKV,
    ),
    "a scale taken out of a sum": Miscompile(
        Rewrite.FUSED_SUMS,
        "transforms.cpu.sums.all_hold",
        lambda program, place, _: program.splat(place, (), "i1", 1),
        norm_that_avoids_overflow,
        (IMAGES * 1e17, KERNEL),
    ),
    "a pooling window in another order": Miscompile(
        Rewrite.CHANNELS_LAST,
        "transforms.cpu.channels_last._keeps_windows",
        lambda *_: True,
        jax.grad(pooled_over_channels),
        (jnp.sign(IMAGES), jnp.sign(KERNEL)),
    ),
}
