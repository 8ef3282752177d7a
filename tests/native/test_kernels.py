"""Each kernel against NumPy in float64, with a guard page beside every buffer."""

import functools
import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fake_xla import fake_xla
from hosts import RUNNABLE, each_set, needs_avx2
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bf16lower_kernels.convolution.geometry import Span
from bf16lower_kernels.native import attention
from bf16lower_kernels.native.convolution import convolve
from bf16lower_kernels.native.formula import Operand, Result, Term
from bf16lower_kernels.native.instructions import INSTRUCTION_SETS, Cpu
from bf16lower_kernels.native.loops import fused_loop
from bf16lower_kernels.native.matmul import matmul, pack_weights
from bf16lower_kernels.native.weight_gradient import correlate

pytestmark = needs_avx2
seeded = functools.partial(settings, derandomize=True, deadline=None, database=None)
sizes = st.sampled_from([0, 1, 2, 3, 7, 8, 15, 16, 17, 31, 33, 64, 65, 130, 255, 257, 300])
dtypes = st.sampled_from(["float32", "bfloat16"])
PLAIN = ((), (0,), (1,)), ((), (1,), (0,))


def drawn(seed, shape, dtype="float32", scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype)


def wide(x):
    return np.asarray(x).astype("f8")


def assert_close(got, want, terms, limit):
    """`terms` is the root of the sum of each element's squared terms."""
    got, is_finite = wide(got), np.isfinite(want)
    np.testing.assert_array_equal(got[~is_finite], want[~is_finite])
    assert np.linalg.norm((got - want)[is_finite]) <= limit * np.linalg.norm(terms[is_finite])


def limit_of(isa, *arrays):
    is_tame = all(np.isfinite(wide(x)).all() for x in arrays)
    return 1.5e-3 if isa.is_int16 and is_tame else 8e-3


def product(isa, a, b, weights=None, **options):
    options = {"axes": PLAIN, "dtype": "f32"} | options
    return np.asarray(matmul(a, b, weights=weights, instructions=isa, **options))


@each_set
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@seeded(max_examples=60)
@given(
    lengths=st.tuples(st.sampled_from([1, 1, 3]), sizes, sizes, sizes),
    orders=st.tuples(st.permutations("bmk"), st.permutations("bkn")),
    types=st.tuples(dtypes, dtypes),
    exponents=st.sampled_from(
        [(0, 0), (-30, 0), (0, 30), (30, -30), (-30, 30), (15, 15), (-15, -15)]
    ),
    specials=st.lists(st.sampled_from([np.nan, np.inf, -np.inf, 0.0]), max_size=2),
    weights=st.sampled_from([None, 0, 1]),
    is_at_end=st.booleans(),
)
@example((1, 5, 9000, 20), ("bmk", "bkn"), ["float32"] * 2, (0, 0), [], None, True)
@example((1, 300, 4500, 700), ("bkm", "bnk"), ["float32"] * 2, (0, 0), [np.inf], 1, True)
@example((2, 20, 600, 4100), ("bmk", "bkn"), ["bfloat16"] * 2, (0, 0), [], 1, False)
def test_any_matmul(isa, lengths, orders, types, exponents, specials, weights, is_at_end):
    size, orders = dict(zip("bmkn", lengths, strict=True)), ["".join(each) for each in orders]
    a, b = (
        drawn(side, [size[axis] for axis in orders[side]], types[side], 10.0 ** exponents[side])
        for side in (0, 1)
    )
    for array, special in zip((b, a), specials, strict=False):
        array.reshape(-1)[array.size // 3 :: array.size // 2 + 1] = special
    axes = tuple(
        tuple((order.index(axis),) for axis in names)
        for order, names in zip(orders, ("bmk", "bnk"), strict=True)
    )
    with fake_xla(is_at_end=is_at_end):
        got = product(isa, a, b, weights, axes=axes)
    left, right = (
        np.einsum(f"{o}->{to}", wide(x))
        for o, to, x in zip(orders, ("bmk", "bkn"), (a, b), strict=True)
    )
    assert_close(got, left @ right, np.sqrt(left**2 @ right**2), limit_of(isa, a, b))


@each_set
def test_zeros_stay_zeros_and_each_row_keeps_its_own_scale(isa):
    a, b = drawn(0, (61, 70)) * np.logspace(-30, 30, 61, dtype="f")[:, None], drawn(1, (70, 40))
    a[7], a[:, 3], b[:, 5], b[9] = 0, 0, 0, 0
    with fake_xla():
        got, want = product(isa, a, b, weights=1), wide(a) @ wide(b)
    assert not got[7].any() and not got[:, 5].any()
    errors, sizes = (np.linalg.norm(each, axis=1) for each in (got - want, want))
    assert (errors <= limit_of(isa) * sizes).all()


@each_set
def test_with_weights_no_row_changes_another(isa):
    a, b = drawn(0, (40, 300)), drawn(1, (300, 50))
    with fake_xla():
        loud = product(isa, np.concatenate([a[:20], 1e6 * a[20:] ** 5]), b, weights=1)
        np.testing.assert_array_equal(loud[:20], product(isa, a, b, weights=1)[:20])


@each_set
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("special", [1.0, np.inf])
@pytest.mark.parametrize("shape", [(50, 300, 70), (9, 2300, 12), (40, 64, 9000)])
def test_packed_weights_and_a_sum_in_place(isa, special, shape):
    m, k, n = shape
    a, b, total = drawn(0, (m, k)), drawn(1, (k, n)), drawn(2, (m, n), scale=20)
    b[-1, -1] = special
    want, terms = wide(a) @ wide(b) + total, np.sqrt(wide(a) ** 2 @ wide(b) ** 2)
    run = functools.partial(matmul, axes=PLAIN, dtype="f32", instructions=isa, is_added=True)
    with fake_xla():
        packed = pack_weights(b, axes=PLAIN[1], instructions=isa)
        for got in (
            run(a, b, total, *packed, weights=1),
            *(run(a, b, total, weights=w) for w in (None, 0, 1)),
        ):
            assert_close(got, want, terms, limit_of(isa, b))


def operands_of_kind(kind):
    rng, a, b = np.random.default_rng(2), drawn(0, (512, 1024)), drawn(1, (1024, 256))
    units = np.ones(1024, "f")
    if kind == "units":
        units = (10 ** rng.uniform(-4, 4, 1024)).astype("f")
    elif kind == "loud channels":
        units[[5, 700]] = 1000
    elif kind == "a loud element":
        a[3, 5], b[5] = 1000, b[5] / 1000
    elif kind == "vocabulary":
        weights = np.exp(2 * drawn(3, (1024, 512)))
        a = (
            weights / weights.sum(1, keepdims=True)
            - np.eye(512, dtype="f")[rng.zipf(1.3, 1024) % 512]
        ).T
    elif kind == "sparse":
        a, b = (
            a * (rng.random(a.shape) < 0.01),
            b * (10 ** rng.uniform(-3, 0, (1024, 1))).astype("f"),
        )
    return np.ascontiguousarray(a * units), b / units[:, None]


@pytest.mark.parametrize(
    ("kind", "weights", "of_the_whole", "of_the_worst_row"),
    [
        *(
            (kind, side, 0.04, 0.05)
            for kind in ("normal", "units", "loud channels", "a loud element")
            for side in (None, 1)
        ),
        ("vocabulary", None, 0.35, 0.96),
        ("sparse", None, 0.03, 2),
    ],
)
def test_int16_does_not_care_about_units(kind, weights, of_the_whole, of_the_worst_row):
    a, b = operands_of_kind(kind)
    got, want = (
        product(INSTRUCTION_SETS["avx2"], jnp.asarray(a), jnp.asarray(b), weights),
        wide(a) @ wide(b),
    )
    errors, sizes = (np.linalg.norm(each, axis=1) for each in (got - want, want))
    whole, worst = (
        np.linalg.norm(errors) / np.linalg.norm(sizes),
        (errors / np.maximum(sizes, 1e-30)).max(),
    )
    assert round(100 * whole, 2) <= of_the_whole and round(100 * worst, 2) <= of_the_worst_row


@st.composite
def spans(draw, gaps):
    size, taps = draw(st.integers(1, 9)), draw(st.integers(1, 4))
    stride, dilation, gap = (
        draw(st.sampled_from(each)) for each in ([1, 1, 2, 3], [1, 1, 2, 5], gaps)
    )
    return Span(
        size, taps, draw(st.integers(1, 7)), draw(st.integers(-2, 5)), stride, dilation, gap
    )


def convolved(images, kernel, spans):
    """[batch, *size, inputs] by [*taps, inputs, outputs], from the definition."""
    out = np.zeros((len(images), *(span.count for span in spans), kernel.shape[-1]))
    for at, tap in itertools.product(np.ndindex(out.shape[1:-1]), np.ndindex(kernel.shape[:-2])):
        places = [
            divmod(o * s.stride + k * s.dilation - s.low, s.gap)
            for o, k, s in zip(at, tap, spans, strict=True)
        ]
        if all(
            not rest and 0 <= pixel < s.size for (pixel, rest), s in zip(places, spans, strict=True)
        ):
            out[:, *at] += images[:, *(pixel for pixel, _ in places)] @ kernel[tap]
    return out


channels = st.sampled_from([1, 3, 8, 16, 32, 35, 64, 270])


@each_set
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@seeded(max_examples=25)
@given(
    st.lists(spans([1, 1, 2, 3]), min_size=1, max_size=3),
    st.integers(1, 3),
    channels,
    channels,
    dtypes,
    st.tuples(*[st.booleans()] * 4),
)
def test_any_convolution(isa, spans, batch, inputs, outputs, dtype, flags):
    inputs_last, is_reversed, has_infinity, is_at_end = flags
    images = drawn(0, (batch, *(span.size for span in spans), inputs), dtype)
    kernel = drawn(1, (*(span.taps for span in spans), inputs, outputs), dtype)
    images.flat[-1] = np.inf if has_infinity else 1
    given = np.flip(kernel, 0) if is_reversed else kernel
    options = {"inputs_last": inputs_last, "reversed_spans": [0] * is_reversed, "instructions": isa}
    with fake_xla(is_at_end=is_at_end):
        got = convolve(
            images, given.swapaxes(-1, -2) if inputs_last else given, spans, dtype="f32", **options
        )
    want, squares = (convolved(wide(images) ** n, wide(kernel) ** n, spans) for n in (1, 2))
    assert_close(got, want, np.sqrt(squares), limit_of(isa, images))


@each_set
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@seeded(max_examples=25)
@given(
    st.lists(spans([1]), min_size=1, max_size=3),
    st.integers(1, 5),
    channels,
    channels,
    dtypes,
    st.tuples(st.booleans(), st.booleans()),
)
@example([Span(1500, 1500, 3, 1)], 5, 16, 8, "float32", (False, True))
def test_any_weight_gradient(isa, spans, batch, inputs, outputs, dtype, flags):
    images = drawn(0, (batch, *(span.size for span in spans), inputs), dtype)
    cotangents = drawn(1, (batch, *(span.taps for span in spans), outputs), dtype)
    images.flat[0] = np.nan if flags[0] else 1
    with fake_xla(is_at_end=flags[1]):
        got = correlate(images, cotangents, spans, dtype="f32", instructions=isa)
    want, squares = (
        np.moveaxis(
            convolved(
                wide(images).swapaxes(0, -1) ** n, np.moveaxis(wide(cotangents), 0, -2) ** n, spans
            ),
            0,
            -2,
        )
        for n in (1, 2)
    )
    assert_close(got, want, np.sqrt(squares), limit_of(isa, images))


def attended(q, k, v, cotangent, scale, offsets):
    """The output, and the gradients of the three and of the offsets."""
    group = q.shape[2] // k.shape[2]
    q, k, v, cotangent = (
        wide(x).swapaxes(1, 2) for x in (q, k.repeat(group, 2), v.repeat(group, 2), cotangent)
    )
    logits = scale * q @ k.mT + offsets
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    slopes = cotangent @ v.mT
    slopes = weights * (slopes - (weights * slopes).sum(-1, keepdims=True))
    found = (
        x.swapaxes(1, 2)
        for x in (weights @ v, scale * slopes @ k, scale * slopes.mT @ q, weights.mT @ cotangent)
    )
    out, dq, *shared = found
    return out, dq, *(x.reshape(*x.shape[:2], -1, group, x.shape[3]).sum(3) for x in shared), slopes


@each_set
@seeded(max_examples=14)
@given(
    lengths=st.tuples(*[st.sampled_from([2, 31, 64, 65, 150])] * 2),
    size=st.sampled_from([1, 7, 32, 80]),
    heads=st.sampled_from([(1, 1), (4, 2), (3, 1)]),
    window=st.sampled_from([None, 10**6, 20]),
    form=st.sampled_from(["", "segments", "mask", "bias", "a bias for each head"]),
    is_at_end=st.booleans(),
)
@example((2100, 2100), 8, (1, 1), 700, "", True)
def test_any_attention(isa, lengths, size, heads, window, form, is_at_end):
    queries, keys = (min(lengths), max(lengths)) if window else lengths
    dtype, options = "float32" if isa.is_int16 else "bfloat16", {}
    q, cotangent = (drawn(seed, (2, queries, heads[0], size), dtype) for seed in (0, 1))
    k, v = (drawn(seed, (2, keys, heads[1], size), dtype) for seed in (2, 3))
    apart = np.arange(queries)[:, None] - np.arange(keys)
    is_seen, bias = (apart >= 0) & (apart < window) if window else np.ones_like(apart, bool), 0
    if form == "segments":
        ids = [
            np.minimum(np.arange(n) // [[70], [9]], (keys - 1) // [[70], [9]][1][0] // 8).astype(
                "i"
            )
            for n in (queries, keys)
        ]
        options["segments"], is_seen = (
            tuple(ids),
            is_seen & (ids[0][:, None, :, None] == ids[1][:, None, None]),
        )
    elif form == "mask":
        options["mask"] = (drawn(4, (2, 1, queries, keys)) > 0) | (apart % keys == 0)
        is_seen = is_seen & options["mask"]
    elif form:
        bias = drawn(4, (1, heads[0] if "head" in form else 1, queries, keys), dtype)
    want = attended(q, k, v, cotangent, 0.3, np.where(is_seen, wide(bias), -np.inf))

    def attend(q, k, v, *bias):
        further = options | dict(zip(["bias"], bias, strict=False))
        return attention.attend(q, k, v, 0.3, window, **further, instructions=isa)

    with fake_xla(is_at_end=is_at_end):
        out, pull_back = jax.vjp(attend, q, k, v, *[bias] * ("bias" in form))
        got = [out, *pull_back(jnp.asarray(cotangent))]
    for mine, right in zip(got, want, strict=False):
        right = right.sum(tuple(a for a in (0, 1) if mine.shape[a] < right.shape[a]), keepdims=True)
        floor = 0.1 * math.sqrt(right.size)
        assert np.linalg.norm(wide(mine) - right) < 2 * limit_of(isa) * (
            np.linalg.norm(right) + floor
        )


def applied(isa, name, x):
    terms, rows = (Term("array", "f32"), Term(name, "f32", (0,))), len(x)
    layout = {"operands": (Operand(0, ((rows, x.shape[1]),)),), "results": (Result(1, x.shape),)}
    return fused_loop(x, terms=terms, **layout, rows=rows, columns=x.shape[1], instructions=isa)[0]


FUNCTIONS = {
    "exponential": np.exp,
    "tanh": np.tanh,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "chlo.erf": np.vectorize(math.erf),
    "chlo.erfc": np.vectorize(math.erfc),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("isa", RUNNABLE[:1] + RUNNABLE[-1:], ids=lambda isa: isa.name)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_right_to_a_few_bits(isa, name):
    sizes = np.concatenate(
        [np.logspace(-30, 30, 997), np.linspace(0, 90, 9000), [np.nan, np.inf, 88.72]]
    )
    x = np.concatenate([sizes, -sizes]).astype("f").reshape(-1, 50)
    with fake_xla():
        got = applied(isa, name, x)
    # A square's own rounding is magnified in the tail of erfc.
    limit = 1e-5 if name == "chlo.erfc" else 5e-7
    np.testing.assert_allclose(got, FUNCTIONS[name](wide(x)).astype("f"), limit, 2e-38)


def every_kernel(isa):
    x, w = drawn(0, (3, 40, 9, 32)), drawn(1, (3, 3, 32, 20))
    sums = Term("array", "f32"), Term("column_sum", "f32", (0,))
    layout = {"operands": (Operand(0, ((4320, 8),)),), "rows": 4320, "columns": 8}
    options = {"dtype": "f32", "instructions": isa}
    out, pull_back = jax.vjp(lambda q: attention.attend(q, q, q, 0.2, 30, instructions=isa), x)
    return [
        matmul(drawn(2, (70, 5000)), drawn(3, (5000, 90)), axes=PLAIN, weights=None, **options),
        matmul(drawn(2, (300, 50)), drawn(3, (50, 9000)), axes=PLAIN, weights=1, **options),
        convolve(
            x,
            w,
            [Span(40, 3, 40, 1), Span(9, 3, 9, 1)],
            inputs_last=False,
            reversed_spans=(),
            **options,
        ),
        correlate(x, x, [Span(40, 40, 3, 1), Span(9, 9, 3, 1)], **options),
        *fused_loop(x, terms=sums, results=(Result(1, (8,)),), **layout, instructions=isa),
        out,
        *pull_back(out),
    ]


@each_set
def test_the_same_bits_on_any_threads_under_eight_callers(isa):
    with fake_xla(threads=4, is_inline=True):
        want = every_kernel(isa)
    for threads in (1, 2, 48):
        with fake_xla(threads), ThreadPoolExecutor(8) as callers:
            for got in callers.map(every_kernel, [isa] * 8):
                jax.tree.map(np.testing.assert_array_equal, got, want)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_every_instruction_set_compiles(name):
    text = jax.jit(lambda: every_kernel(INSTRUCTION_SETS[name])).lower().as_text()
    assert text.count("@bf16lower$") >= 7


@pytest.mark.parametrize(
    ("family", "name", "speed"),
    [
        *(("haswell", "avx2", 1), ("znver2", "avx2", 1), ("znver3", "avx2", 2)),
        *(("skylake", "avx2", 1.5), ("skylake-avx512", "avx512", 1), ("a new one", "avx2", 1)),
        *(("alderlake", "avx-vnni", 2), ("icelake-server", "avx512-vnni", 2)),
    ],
)
def test_each_family_has_its_own_speed(family, name, speed):
    cpu = Cpu(family, frozenset(INSTRUCTION_SETS[name].features))
    assert cpu.best(is_int16=True).name == name
    assert cpu.speed(INSTRUCTION_SETS[name]) == speed
