"""Random ops between channels-first convolutions. All axes have one size, so only values tell."""

import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from bf16lower import Policy, precision_lower
from support import error, normal, on_x86

pytestmark = [on_x86, pytest.mark.onednn]
SIDE = 6


def random_op(rng):
    """Of the last value and an earlier one."""
    order = a, b, *_ = rng.sample(range(4), 4)
    place, window = rng.randrange(5), [rng.choice([1, 1, 2, 3]) for _ in range(4)]
    edges = [(2, -2, 0) if axis == a else (0, 0, 0) for axis in range(4)]

    def split(x):
        return x.reshape(*x.shape[:a], 2, 3, *x.shape[a + 1 :])

    def corner(y):
        return [(y[0, 0, 0, 0] > 9) + axis for axis in order]

    def swapping(carry, _):
        return (carry[1].transpose(order), carry[0] + carry[1]), carry[0]

    ops = [
        lambda x, y: jnp.tanh(x.transpose(order)) * y,
        lambda x, y: x + y.sum(a),
        lambda x, y: x * jnp.expand_dims(y.sum((a, b)), (0, 1 + a % 3)),
        lambda x, y: jnp.stack([x, jnp.sin(y)], place).sum(place),
        lambda x, y: x + lax.broadcast_in_dim(y.sum(a), x.shape, sorted(order[1:])),
        lambda x, y: (split(x) - split(y).mean(place, keepdims=True)).reshape(x.shape),
        lambda x, y: jnp.flip(split(x), place).reshape(x.shape),
        lambda x, y: jax.nn.softmax(x.reshape(SIDE, SIDE, -1), a % 3).reshape(x.shape),
        lambda x, y: jnp.roll(x, (1, 2), (a, b)) + jnp.cumsum(y, a),
        lambda x, y: lax.slice_in_dim(x, 0, SIDE, 2, a).repeat(2, a),
        lambda x, y: lax.pad(x, 0.0, edges) + lax.index_in_dim(y, 2, b, False),
        lambda x, y: lax.reduce_window(x, 0.0, lax.add, window, [1] * 4, "SAME"),
        lambda x, y: lax.dynamic_update_slice(x, lax.dynamic_slice(y, corner(y), window), order),
        lambda x, y: lax.scan(swapping, (x, y), length=2)[1].sum(0),
        lambda x, y: lax.cond(y[0, 1, 2, 3] > 0, lambda: x.transpose(order), lambda: x + y),
        lambda x, y: jax.checkpoint(lambda x, y: jnp.sin(x) * y.sum(a))(x, y),
    ]
    return rng.choice(ops)


def random_network(seed):
    rng = random.Random(seed)
    layouts = ["NCHW", "NCHW", "NCHW", "NHWC", "CNHW"]
    blocks = [
        (rng.choice(layouts), [(random_op(rng), rng.random()) for _ in range(rng.randint(1, 3))])
        for _ in range(2)
    ]

    def conv(x, w, layout):
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, (layout, "OIHW", layout))

    def network(w, x):
        values = [x, conv(x, w, "NCHW")]
        for layout, ops in blocks:
            for op, earlier in ops:
                values.append(op(values[-1], values[int(earlier * len(values))]))
            values.append(conv(values[-1], w, layout))
        return jnp.square(values[-1]).mean(), (values[2], values[-1])

    return jax.grad(network, (0, 1), has_aux=True) if seed % 2 else network


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.slow
def test_the_result_is_that_of_jit(seed):
    fun, args = random_network(seed), (normal(SIDE, SIDE, 3, 3) / 8, normal(*[SIDE] * 4))
    got = precision_lower(fun, Policy(matmul="off", convolution="onednn"))(*args)
    for ours, theirs in zip(*map(jax.tree.leaves, (got, jax.jit(fun)(*args))), strict=True):
        assert error(ours, theirs) < 1e-4
