"""Seeded programs that have odd ops inside each kind of region that gets rewritten."""

import random
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from odd_ops import GENTLE, OPS, POOL, ROUGH, Draw, start_for

DEVICES = 2


class Step(NamedTuple):
    site: int  # Which of the region's three places it goes to.
    op: str
    seed: int


@dataclass(frozen=True)
class Case:
    """A program. Without any of its steps, or with a default for any field, it is one too."""

    region: str
    seed: int
    steps: tuple[Step, ...] = ()
    frame: str = "plain"
    has_gradient: bool = False
    data: str = "normal"
    budget: str | float = "auto"  # A number is a share of what jax.jit takes.
    target: str | None = None


class Builder(Draw):
    def __init__(self, case, pool):
        super().__init__(case.seed, pool, [])
        self.case = case

    def odd(self, site, x):
        for step in self.case.steps:
            if step.site == site:
                x = OPS[step.op](Draw(step.seed, self._pool, self.results), x)
        return x

    def whole(self, *shape):
        """Whole numbers if the data are, so that ties stay ties in any order of additions."""
        return jnp.round(self.array(*shape)) if self.case.data == "ties" else self.array(*shape)


def masked(draw, scores):
    rows, keys = (lax.broadcasted_iota("int32", scores.shape[-2:], axis) for axis in (0, 1))
    reach = draw.pick(0, 0, -1, 3)
    allowed = draw.pick(
        lambda: keys <= rows + reach,
        lambda: (keys <= rows) & (keys > rows - 6),
        lambda: keys >= rows,
        lambda: jnp.asarray(np.tri(70, 70, reach, bool))[: len(rows), : rows.shape[1]],
        lambda: jnp.asarray(np.tri(*rows.shape, dtype=bool)),
        lambda: draw.array(1, scores.shape[-1]) > -1,
        lambda: None,
    )()
    if allowed is None:
        return scores
    return jnp.where(allowed, scores, draw.pick(-1e30, -1e9, -np.inf if reach >= 0 else -1e4))


def attention(draw, x, layers=1):
    batch, length, width = x.shape
    heads, others = draw.pick(1, 2), draw.pick(length, length, length + 8)
    bias = draw.array(heads, length, others) if layers > 1 or draw.random() < 0.2 else 0
    bias = jnp.broadcast_to(bias, (batch, heads, length, others)) if layers > 1 else bias
    total, every = 0, []
    for _ in range(layers):
        q = x[:, None] * draw.array(heads, 1, width)
        k = x[:, None] + q if others == length else draw.array(batch, heads, others, width)
        scores = masked(draw, draw.odd(0, jnp.einsum("bhqd,bhkd->bhqk", q, k) / 4 + bias))
        weights = draw.odd(2, jax.nn.softmax(draw.odd(1, scores)))
        values = draw.array(*weights.shape[:2], weights.shape[-1], 2)
        mixed = jnp.einsum(draw.pick("bhqk,bhkd->bhqd", "bhqk,bhkd->bhdq"), weights, values)
        total = total + jnp.sin(mixed).sum()
        draw.results.append(mixed)
        draw.results += [weights.sum(0)] * (draw.random() < 0.5)
        every.append(weights)
    kinds = [(0, lax.add), (2, lax.add), (1, lax.mul), (0, lax.max)]
    is_alike = layers > 1 and len({each.shape for each in every}) == 1
    for start, combine in draw.sample(kinds, draw.pick(0, 2, 3) * is_alike):
        together, axis = 1 + lax.stop_gradient(sum(every)), draw.pick(0, 3)
        start = start_for(together.shape[axis], combine is lax.mul, start)
        draw.results.append(lax.reduce(together, start, combine, [axis]))
    return total


def shared_bias(draw, x):
    return attention(draw, x, layers=3)


def logits(draw, x):
    x = jnp.concatenate([x, jnp.sin(x), jnp.cos(x), -x][: draw.pick(1, *[4] * 7)], -1)
    width, words = x.shape[-1], 4 * x.shape[-1] + draw.pick(0, 4, 21)
    z = x @ draw.array(width, words) if draw.pick(0, 1) else x @ draw.array(words, width).T
    z = draw.odd(0, z)
    if draw.random() < 0.2:
        z = jax.nn.log_softmax(z)
    if z.shape[1] > 3:
        rows = draw.pick(slice(None), slice(-1), slice(-1), slice(1, None), slice(1, -2))
        z = draw.pick(
            *[lambda: z[:, rows]] * 4,
            lambda: lax.dynamic_slice_in_dim(z, draw.pick(0, 1, 9), z.shape[1] - 2, 1),
            lambda: jnp.split(z, [1, z.shape[1] - 1], 1)[1],
        )()
    z = draw.odd(1, z.reshape(-1, z.shape[-1]) if draw.random() < 0.4 else z)
    scores = draw.odd(2, jax.nn.log_softmax(z))
    labels = jnp.int32(abs(draw.array(*scores.shape[:-1])) * 9) % scores.shape[-1]
    longer = jnp.concatenate([labels[..., :1], labels], -1)
    picked = draw.pick(
        lambda: jnp.take_along_axis(scores, labels[..., None], -1),
        lambda: (scores * jax.nn.one_hot(labels, scores.shape[-1])).sum(-1),
        lambda: (scores * jax.nn.one_hot(longer, scores.shape[-1])[..., 1:, :]).sum(-1),
        lambda: jnp.take_along_axis(scores, labels[..., None], -1),
        lambda: scores[(*jnp.ix_(*map(jnp.arange, labels.shape)), labels)],
        lambda: scores[(*jnp.ix_(*map(jnp.arange, labels.shape)), labels)],
    )()
    draw.results += [picked] * draw.pick(0, 1)
    return picked.mean()


def wide_layer(draw, x):
    hidden = draw.odd(1, jnp.tanh(draw.odd(0, x @ draw.array(x.shape[-1], 48))))
    if draw.random() < 0.3:
        hidden = hidden * (x @ draw.array(x.shape[-1], 1)).sum()
    y = draw.odd(2, hidden) if draw.random() < 0.5 else hidden
    y = y @ draw.array(y.shape[-1], 2)
    draw.results.append(y)
    return jnp.sin(y).sum()


def stored_weights(draw, x):
    """Weights in bf16, which are widened and never rounded."""
    table = draw.stored.astype("float32")
    angles = draw.array(x.shape[-1])
    x = draw.odd(0, x * jnp.sin(angles) + table[draw.integers(-70, 70, *x.shape[:2]), : x.shape[2]])
    x = x + draw.stored.astype("float32")[jnp.int32(abs(draw.array(x.shape[1])) * 9)].mean()
    y = draw.odd(1, jnp.tanh(x[0, :2]) @ draw.array(x.shape[-1], 64))
    y = y @ draw.array(y.shape[-1], 64)
    y = y @ (table.T if draw.pick(0, 1) else table)
    draw.results.append(y)
    return jnp.sin(y).sum()


def restored(x, like):
    """`x`, cut or padded to the shape of `like`."""
    return lax.pad(
        x, 0.0, [(0, want - has, 0) for want, has in zip(like.shape, x.shape, strict=True)]
    )


def layer(draw, site, x, w):
    return x + restored(jnp.tanh(draw.odd(site, jnp.sin(x @ w)) / 2), x) @ w.T


def deep(draw, x):
    x = x @ draw.array(x.shape[-1], 8)
    for site in (0, None, 1, None, 2):
        x = layer(draw, site, x, draw.array(8, 8) / 4)
    return jnp.sin(x).sum()


def recurrence(draw, x):
    def cell(state, given):
        inner = Builder(draw.case, draw._pool)
        state = jnp.tanh(restored(inner.odd(1, inner.odd(0, state @ w + given)), state))
        return state, inner.results

    w, length = draw.array(x.shape[-1], x.shape[-1]) / 4, draw.pick(3, 23, 150, 256, 301)
    inputs = draw.array(length, 1, 1, x.shape[-1])
    x, results = lax.scan(cell, x, inputs, reverse=draw.pick(False, True))
    draw.results += results
    return jnp.sin(x).sum()


def convolve(draw, x, layout):
    channels, rank = x.shape[layout.index("C")], x.ndim - 2
    groups = draw.pick(1, 1, channels)
    kind = draw.pick("plain", "plain", "strided", "transposed", "dilated")
    taps, twos = [draw.pick(1, 2, 3, 3)] * rank, [draw.pick(2, 2, 3)] * rank
    w = draw.whole(channels if groups > 1 else draw.pick(1, 4, 4, 4), channels // groups, *taps)
    return lax.conv_general_dilated(
        x,
        w,
        twos if kind == "strided" else [1] * rank,
        [(taps[0] - 1, taps[0] - 1)] * rank,
        twos if kind == "transposed" else None,
        twos if kind == "dilated" else None,
        (layout, "OIHW"[: x.ndim], layout),
        groups,
    )


def convolutions(draw, x):
    x = draw.pick(x.reshape(len(x), 4, 4, -1), x.reshape(len(x), 4, 4, -1), x.mT)
    layout = draw.pick("NCHW", "NCHW", "NCHW", "NHWC") if x.ndim == 4 else draw.pick("NCH", "NHC")
    layout = "NCHW"[: x.ndim] if draw.case.data == "ties" else layout  # It is then moved.
    y = convolve(draw, x, layout)
    others = tuple(at for at, name in enumerate(layout) if name != "C")
    draw.results.append(y)
    if draw.case.data in ("huge", "tiny"):
        largest = jnp.abs(y).max(draw.pick(None, others), keepdims=True)
        draw.results.append(jnp.square(y / largest).sum(others))
        y = y / largest
    elif draw.case.data != "ties" and draw.random() < 0.5:
        y = (y - y.mean(others, keepdims=True)) * lax.rsqrt(y.var(others, keepdims=True) + 1)
    if draw.case.data == "ties" and draw.random() < 0.7:
        sizes = zip(layout, y.shape, strict=True)
        window = [
            1 if name == "N" else min(size, draw.pick(1, 2, 2, 2, 3, 3)) for name, size in sizes
        ]
        y = lax.reduce_window(y, -np.inf, lax.max, window, window, "SAME")
    elif draw.random() < 0.5:
        y = OPS["max_pool"](draw, y)
    y = draw.odd(2, draw.odd(1, draw.odd(0, y)))
    y = convolve(draw, y, layout) if draw.random() < 0.3 else y
    return (y * draw.whole(*y.shape[1:])).sum()


def collectives(draw, x):
    """Small whole numbers, which 16 bits hold exactly, in sums that share buckets."""

    @jax.named_scope("wire")
    def sums(x):
        terms = [jnp.sign(draw.odd(site, x)) for site in range(3)]
        totals = [lax.psum(term, "devices") for term in terms]
        totals.append(lax.psum(jnp.sign(totals[draw.randrange(3)]) * terms[0].max(), "devices"))
        totals.append(lax.psum(jnp.sign(x[:, : draw.pick(0, 1, 3)]), "devices"))
        draw.results.clear()
        return draw.sample(totals, len(totals))

    x = lax.stop_gradient(x)
    draw.results += jax.shard_map(sums, mesh=mesh(), in_specs=jax.P("devices"), out_specs=jax.P())(
        x
    )
    halves = lax.with_sharding_constraint(jnp.sign(x), jax.NamedSharding(mesh(), jax.P("devices")))
    start, combine = draw.pick((0, lax.add), (0, lax.add), (1, lax.mul), (1, lax.max))
    draw.results.append(lax.reduce(halves, np.float32(start), combine, [0]))
    return x.sum()


# With how many of a hundred programs have each.
REGIONS = {attention: 19, shared_bias: 9, logits: 31, wide_layer: 11, stored_weights: 4, deep: 2}
REGIONS |= {recurrence: 6, convolutions: 15, collectives: 3}
_BY_NAME = {region.__name__: region for region in REGIONS}


def mesh():
    return jax.sharding.Mesh(np.array(jax.devices()[:DEVICES]), ("devices",))


def framed(case, body):
    """`body` takes a batch and the pool, and gives a loss and further results."""
    frame = case.frame

    def scanned(x, pool):
        def step(scale, _):
            loss, results = body(x * scale, pool)
            # Ties last only among whole numbers. Otherwise the order of additions breaks them.
            change = 1 if case.data == "ties" else jnp.tanh(loss / 99) / 9
            return scale + change, (loss, results)

        losses, results = lax.scan(step, np.float32(1), length=2)[1]
        return losses.sum(), results

    def on_each_device(x, pool):
        def shard(x, pool):
            return jax.tree.map(lambda each: each[None], body(x, pool))

        specs = {"in_specs": (jax.P("devices"), jax.P()), "out_specs": jax.P("devices")}
        losses, results = jax.shard_map(shard, mesh=mesh(), check_vma=False, **specs)(x, pool)
        return losses.sum(), results

    def in_a_branch(x, pool):
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(body, x, pool))
        return lax.cond(pool[0] < 99, body, lambda *_: blank, x, pool)

    frames = {"scan": scanned, "shard_map": on_each_device, "branch": in_a_branch}
    return jax.checkpoint(body) if frame == "checkpoint" else frames.get(frame, body)


def program(case):
    """The function, and its arguments."""
    rng = np.random.default_rng(case.seed)
    is_shared = case.frame in ("shard_map", "sharded") or case.region == "collectives"
    batch = rng.choice([2, 4] if is_shared else [1, 2, 3])
    shape = batch, rng.choice([16, 24, 32, 33]), 4
    shape = (batch, rng.choice([16, 20, 24]), 4) if case.region == "convolutions" else shape
    x, pool = rng.standard_normal(shape, np.float32), rng.standard_normal(POOL, np.float32)
    x = {"ties": np.sign(x), "huge": x * 1e19, "tiny": x * 1e-24}.get(case.data, x)
    if case.data == "infinity":
        x.flat[rng.integers(x.size)] = np.inf
    stored = rng.standard_normal((64, 64), np.float32).astype(jnp.bfloat16) / 8

    def fun(x, pool, stored=None):
        def body(x, pool):
            draw = Builder(case, pool)
            draw.stored = stored
            return _BY_NAME[case.region](draw, x), draw.results

        def loss(x, pool):
            loss, results = framed(case, body)(x, pool)
            smooth = [each for each in results[::2] if each.dtype == "float32"]
            return loss + sum(each.sum() for each in smooth) / 8, results

        return (jax.grad(loss, (0, 1), has_aux=True) if case.has_gradient else loss)(x, pool)

    if case.frame == "sharded":
        x = jax.device_put(x, jax.NamedSharding(mesh(), jax.P("devices")))
    return fun, (x, pool, stored.astype(jnp.bfloat16))[: 2 + (case.region == "stored_weights")]


def random_case(seed):
    rng = random.Random(seed)
    region = rng.choices(list(_BY_NAME), list(REGIONS.values()))[0]
    ops = [rng.choice(rng.choice([GENTLE, GENTLE, ROUGH])) for _ in range(rng.choice([1, 1, 2, 3]))]
    steps = tuple(Step(rng.randrange(3), op.__name__, rng.getrandbits(20)) for op in ops)
    steps = steps[: rng.choice([0, 1, 1, 3])] if region == "logits" else steps  # One ends most.
    if region == "collectives":
        return Case(region, seed, steps)
    frames = {"plain": 9, "scan": 2, "checkpoint": 1, "branch": 1, "shard_map": 3, "sharded": 5}
    data = {"normal": 9, "infinity": 1}
    if region == "convolutions":
        data = {"normal": 3, "infinity": 3, "ties": 4, "huge": 1, "tiny": 1}
    elif region in ("attention", "shared_bias"):
        frames["sharded"] = 9
    kind = rng.choices(list(data), list(data.values()))[0]
    gradients = 0.4 if region in ("attention", "wide_layer") else 0.75  # They end many regions.
    needs_budget = region in ("wide_layer", "stored_weights", "deep", "recurrence")
    return Case(
        region,
        seed,
        steps,
        rng.choices(list(frames), list(frames.values()))[0],
        has_gradient=region in ("deep", "recurrence") or kind == "ties" or rng.random() < gradients,
        data=kind,
        budget=rng.choice(["min", "min", 0.7] + ["auto"] * (0 if needs_budget else 9)),
        target="gpu" if region == "logits" and rng.random() < 0.6 else None,
    )
