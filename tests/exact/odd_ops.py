"""The ops that the fuzzer puts inside a region: those that ordinary layers seldom have.

Each takes a `Draw` and an array of any shape, and returns an array of the same rank. The last axis
may not become empty, so that what follows has something to work on.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

POOL = 8192


class Draw(random.Random):
    """One step's choices, its further arrays, and the further results that it adds."""

    def __init__(self, seed, pool, results):
        super().__init__(seed)
        self._pool, self.results = pool, results

    def pick(self, *choices):
        return self.choice(choices)

    def axis(self, x):
        """More often one of the last two, along which tiles are cut and skipped."""
        return self.pick(*range(x.ndim), x.ndim - 2, x.ndim - 2, x.ndim - 1)

    def axes(self, x):
        return tuple(sorted(self.sample(range(x.ndim), self.pick(1, 1, self.randint(0, x.ndim)))))

    def constant(self, *shape):
        return np.random.default_rng(self.getrandbits(32)).standard_normal(shape, np.float32)

    def integers(self, low, high, *shape):
        return np.random.default_rng(self.getrandbits(32)).integers(low, high, shape, np.int32)

    def array(self, *shape):
        """Mostly a part of an argument, and otherwise closed over."""
        size = int(np.prod(shape))
        if size > POOL or self.random() < 0.2:
            return jnp.asarray(self.constant(*shape))
        start = self.randint(0, POOL - size)
        return lax.reshape(lax.slice(self._pool, [start], [start + size]), shape)

    def beside(self, x):
        """An array that broadcasts to `x`."""
        return self.array(*(self.pick(1, size) for size in x.shape))


def on_axis(x, axis, entry, others):
    return [entry if at == axis else others for at in range(x.ndim)]


def unary(draw, x):
    functions = jnp.tanh, jnp.sin, jnp.negative, jax.nn.sigmoid, jax.nn.relu, jnp.abs, lax.erf
    return draw.choice([*functions, lambda x: jnp.clip(x, -1, 1), lambda x: x * x / 2])(x)


def binary(draw, x):
    return draw.pick(jnp.add, jnp.subtract, jnp.multiply, jnp.maximum)(x, draw.beside(x))


def positions(draw, x):
    a, b = (
        lax.broadcasted_iota(draw.pick("int32", "float32"), x.shape, draw.axis(x)) for _ in "ab"
    )
    return draw.pick(
        lambda: x + (a - b) / 16,
        lambda: jnp.where(a + draw.randint(-2, 4) >= b, x, draw.pick(0.0, -3.0)),
        lambda: x * (a % 2),
    )()


def shorten(draw, x):
    axis = draw.axis(x)
    start, cut, stride = draw.pick((0, 1, 1), (0, 1, 1), (1, 0, 1), (0, 3, 1), (2, 1, 1), (0, 0, 2))
    size = x.shape[axis]
    return lax.slice_in_dim(x, start, size - cut, stride, axis) if size > start + cut else x


def corner_of_a_table(draw, x):
    table = draw.array(*(draw.pick(1, size, size + 3) for size in x.shape[-2:]))
    return x + table[: x.shape[-2], : x.shape[-1]]


def pad(draw, x):
    axis = draw.axis(x)
    edges = draw.pick((1, 0, 0), (0, 1, 0), (1, -1, 0), (-1, 1, 0), (2, 1, 0), (0, 0, 1))
    return lax.pad(x, draw.pick(0.0, 0.5), on_axis(x, axis, edges, (0, 0, 0)))


def reverse(draw, x):
    return draw.pick(jnp.flip, lambda x, axis: jnp.roll(x, 1, axis))(x, draw.axis(x))


def cumulative(draw, x):
    axis, backwards = draw.axis(x), draw.pick(False, True)
    return draw.pick(
        lambda: lax.cumsum(x, axis, backwards) / x.shape[axis],
        lambda: x + lax.cummax(lax.stop_gradient(x), axis, backwards),
        lambda: x * lax.cumprod(1 + jnp.tanh(lax.stop_gradient(x)) / 32, axis, backwards),
    )()


def concatenate(draw, x):
    axis = draw.axis(x)
    other = draw.array(*(draw.pick(0, 1, 2) if at == axis else n for at, n in enumerate(x.shape)))
    return jnp.concatenate(draw.sample([x, other], 2), axis)


def gather(draw, x):
    axis = draw.axis(x)
    size = x.shape[axis]
    return draw.pick(
        lambda: jnp.take(x, draw.integers(0, size, size), axis),
        lambda: jnp.take_along_axis(x, draw.integers(0, size, *x.shape), axis),
        lambda: x + draw.array(5)[draw.integers(-6, 7, *x.shape[-2:])],
        lambda: x + lax.dynamic_index_in_dim(x, jnp.int32(draw.array()), axis),
    )()


def scatter(draw, x):
    axis = draw.axis(x)
    at = x.at[tuple(on_axis(x, axis, draw.randrange(x.shape[axis]), slice(None)))]
    return draw.pick(at.set, at.add, at.max)(0.5)


def first_of_an_axis(draw, x):
    return x - lax.slice_in_dim(x, 0, 1, axis=draw.axis(x)) / 2


def regroup(draw, x):
    """The same elements, under other axes for a while."""
    order = draw.sample(range(x.ndim), x.ndim)
    axis = draw.randrange(x.ndim - 1)
    merged = (*x.shape[:axis], -1, *x.shape[axis + 2 :])
    return draw.pick(
        lambda: jnp.tanh(x.transpose(order)).transpose(np.argsort(order)),
        lambda: binary(draw, x.reshape(merged)).reshape(x.shape),
        lambda: x.swapaxes(axis, axis + 1).reshape(x.shape),
        lambda: jnp.sin(jnp.expand_dims(x, axis)).sum(axis),
        lambda: (x + x.mT) / 2 if x.shape[-1] == x.shape[-2] else x,
    )()


def other_dtype(draw, x):
    return draw.pick(
        lambda: x * lax.convert_element_type(draw.beside(x) > 0, "int8").astype(x.dtype),
        lambda: jnp.real(x.astype("complex64") * (1 + 1j)),
        lambda: x + (lax.bitcast_convert_type(draw.beside(x), "uint32") >> 31).astype(x.dtype),
    )()


def dropout(draw, x):
    key = jax.random.key(draw.randrange(99))
    return jnp.where(jax.random.bernoulli(key, 0.8, x.shape), x / 0.8, 0)


def mix(draw, x):
    """A matmul along one axis."""
    axis = draw.axis(x)
    size = x.shape[axis]
    return jnp.moveaxis(jnp.tensordot(x, draw.array(size, size) / size**0.5, (axis, 0)), -1, axis)


def start_for(count, neutral, other):
    """XLA cuts a longer reduction into groups, and is free to begin each with the start value. So
    there jax.jit has no one result for a start that is not neutral."""
    return np.float32(other if count <= 32 else neutral)


def truncated(x):
    """No step is at 1, which XLA's several kernels for tanh reach at different inputs."""
    return jnp.int32(x * 1.3)


def reduced(draw, x, axes):
    start = np.float32(draw.pick(0, 0.5, -2))
    still = lax.stop_gradient(x)
    count = max(1, np.prod([x.shape[axis] for axis in axes]))

    def largest():
        return jnp.abs(x).max(axes, keepdims=True, initial=1e-30)

    return draw.pick(
        lambda: x.sum(axes) / count,
        lambda: (x * draw.beside(x)).sum(axes) / count,
        lambda: x.max(axes, initial=-9),
        lambda: x.min(axes, initial=9),
        lambda: (1 + still / 8 / count).prod(axes),
        lambda: (still + still * still).prod(axes) if count < 4 else x.sum(axes),
        lambda: lax.reduce(still, start, draw.pick(lax.max, lax.min), axes),
        lambda: lax.reduce(still + jnp.sin(still), start_for(count, 0, start), lax.add, axes),
        lambda: lax.reduce(1 + still / 8 / count, start_for(count, 1, start), lax.mul, axes),
        lambda: draw.pick(jnp.any, jnp.all, jnp.sum)(still > 0.1, axes).astype(x.dtype),
        lambda: lax.reduce(truncated(still), np.int32(0), lax.bitwise_xor, axes).astype(x.dtype),
        lambda: x.astype("complex64").sum(axes).real / count,
        lambda: jnp.sqrt(1 + jnp.square(x / largest()).sum(axes)),
        lambda: jax.nn.logsumexp(x, axes) if x.size else x.sum(axes),
    )()


def normalize(draw, x):
    axes = draw.axes(x)
    return x - jnp.tanh(jnp.expand_dims(reduced(draw, x, axes), axes))


def return_a_reduction(draw, x):
    draw.results.append(reduced(draw, x, draw.axes(x)))
    return x


def return_a_ranking(draw, x):
    still, axis = lax.stop_gradient(x), draw.axis(x)
    ranked = draw.pick(
        lambda: jnp.argmax(still, axis),
        lambda: lax.top_k(still, 1)[0],
        lambda: jnp.sort(still, axis).take(0, axis),
    )
    draw.results.append(ranked())
    return x


def return_a_part(draw, x):
    index = on_axis(x, draw.axis(x), draw.pick(0, 0, -1, slice(2), slice(0, 0, 2)), slice(None))
    draw.results.append(draw.pick(x[tuple(index)], jnp.diagonal(x, 0, -2, -1)))
    return x


def empty(draw, x):
    axis = draw.axis(x)
    nothing = lax.slice_in_dim(x, 0, 0, draw.pick(1, 2), axis)
    weights = draw.array(nothing.shape[-1], 2)
    return draw.pick(
        lambda: x + jnp.tanh(nothing @ weights).sum(),
        lambda: x + jnp.sin(nothing).sum(axis, keepdims=True),
        lambda: jnp.concatenate([x, jnp.tanh(nothing)], axis),
    )()


def control(draw, x):
    return draw.pick(
        lambda: lax.fori_loop(0, draw.pick(0, 1, 2), lambda i, x: jnp.tanh(x) + i, x),
        lambda: lax.cond(draw.array() > 0, jnp.sin, jnp.tanh, x),
        lambda: jax.checkpoint(jnp.sin)(x),
        lambda: lax.optimization_barrier(x),
    )()


def max_pool(draw, x):
    spread = draw.sample(range(x.ndim), min(x.ndim, draw.pick(1, 2, 3, 3)))
    window = [min(n, draw.pick(2, 2, 3)) if a in spread else 1 for a, n in enumerate(x.shape)]
    strides = [draw.pick(1, 2, taps) if taps > 1 else 1 for taps in window]
    return lax.reduce_window(x, -np.inf, lax.max, window, strides, draw.pick("VALID", "SAME"))


def other_pool(draw, x):
    window = on_axis(x, draw.axis(x), 2, 1)
    start, combine = draw.pick((0.0, lax.add), (np.inf, lax.min))
    return lax.reduce_window(x, start, combine, window, [1] * x.ndim, "SAME")


# Most of these leave a region whole enough to be rewritten. The others mostly end it.
GENTLE = [unary, binary, positions, corner_of_a_table, other_dtype, dropout, regroup, normalize]
GENTLE += [return_a_reduction, return_a_reduction, return_a_part, first_of_an_axis, empty, shorten]
ROUGH = [shorten, pad, reverse, cumulative, concatenate, gather, scatter, mix, return_a_ranking]
ROUGH += [control, max_pool, other_pool]
OPS = {op.__name__: op for op in GENTLE + ROUGH}
