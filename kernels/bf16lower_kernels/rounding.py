"""Stochastic rounding from f32, with noise from a hash of each element's index."""

import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

# The two words from which one array's noise is drawn.
Stream = tuple[jax.Array, jax.Array]

_u32 = np.uint32
_GOLDEN = 0x9E3779B1  # Spreads consecutive indices over all 32 bits.
_MULTIPLIERS = (_u32(0x7FEB352D), _u32(0x846CA68B))
_BF16_MAX_BITS = _u32(0x7F7F0000)
_INFINITY_BITS = _u32(0x7F800000)
_QUIET_NAN_BIT = _u32(0x00400000)


def _xorshift(word: jax.Array, places: int) -> jax.Array:
    return lax.bitwise_xor(word, lax.shift_right_logical(word, _u32(places)))


def _scramble(word: jax.Array, salt: jax.Array) -> jax.Array:
    """A bijection of `word`, whose upper half depends on every bit of it and of `salt`."""
    word = lax.add(lax.mul(_xorshift(word, 16), _MULTIPLIERS[0]), salt)
    return lax.mul(_xorshift(word, 15), _MULTIPLIERS[1])


def fold_in(first: jax.Array, second: jax.Array, word: jax.Array) -> Stream:
    """An unrelated stream for each value of `word`."""
    first = _xorshift(_scramble(lax.add(first, word), second), 16)
    return first, _xorshift(_scramble(lax.add(second, _u32(_GOLDEN)), first), 16)


def stream_of(key: jax.Array) -> Stream:
    """The stream for a key of two words, which may be as regular as a step number."""
    high, low = word_of(key, 0), word_of(key, 1)
    return fold_in(*fold_in(lax.full_like(high, _GOLDEN), high, high), low)


def stream_of_counters(*counters: jax.Array) -> Stream:
    """The stream for a program's own step counters. Their copies, under pmap or vmap, are equal."""
    stream = stream_of(jax.numpy.zeros(2, _u32))
    for counter in counters:
        stream = fold_in(*stream, jax.numpy.max(counter).astype(_u32))
    return stream


def site_words(*names: object) -> tuple[int, int]:
    """Two words that stand for a place in a program, the same in every process."""
    digest = hashlib.blake2b(repr(names).encode(), digest_size=8).digest()
    return int.from_bytes(digest[:4]), int.from_bytes(digest[4:])


def at_site(first: jax.Array, second: jax.Array, site: Sequence[jax.Array]) -> Stream:
    """A stream for one place in the program. The site's words are already a hash."""
    return lax.add(first, site[0]), lax.bitwise_xor(second, site[1])


def noise(like: jax.Array, first: jax.Array, second: jax.Array, bits: int) -> jax.Array:
    """So many random bits for each element, from its index in the whole, unsharded array."""
    return _drawn(*_at_each_element(like, first, second), bits)


def _drawn(first: jax.Array, second: jax.Array, bits: int) -> jax.Array:
    return lax.shift_right_logical(_scramble(first, second), _u32(32 - bits))


def _at_each_element(like: jax.Array, first: jax.Array, second: jax.Array) -> Stream:
    sharding = jax.typeof(like).sharding
    placed = {"out_sharding": sharding} if any(sharding.spec) else {}
    words = [first, second]
    word, stride = 0, 1
    for axis, size in reversed(list(enumerate(like.shape))):
        is_static = isinstance(size, int) and isinstance(stride, int)
        if is_static and size == 1:
            continue
        if is_static and stride > 1 and stride * size > 2**32:
            word, stride = 1, 1  # The leading axes count in the other word.
        if is_static and size > 2**32:
            with jax.enable_x64(True):
                wide = lax.broadcasted_iota(np.uint64, like.shape, axis, **placed)
                high = lax.shift_right_logical(wide, np.uint64(32)).astype(_u32)
                index = wide.astype(_u32)
            words[1] = lax.add(words[1], lax.mul(high, _MULTIPLIERS[0]))
        else:
            index = lax.broadcasted_iota(_u32, like.shape, axis, **placed)
        if isinstance(stride, int):
            step = _u32(stride * _GOLDEN % 2**32)
        else:
            step = lax.mul(jax.numpy.asarray(stride).astype(_u32), _u32(_GOLDEN))
        words[word] = lax.add(words[word], lax.mul(index, step))
        stride *= size
    return words[0], words[1]


def round_stochastically(x: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    """One of the two bf16 neighbours of each element, with `x` as its expectation."""
    return lax.bitcast_convert_type(
        _upper_half(x, *_at_each_element(x, first, second)), jax.numpy.bfloat16
    )


def _upper_half(x: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    """Integer ops throughout: compilers delete float round trips, and flush subnormals."""
    bits = lax.bitcast_convert_type(x, _u32)
    magnitude = lax.bitwise_and(bits, _u32(0x7FFFFFFF))
    # Past bf16's largest value, truncate. A NaN needs a payload bit that survives that.
    is_nan = lax.gt(magnitude, _INFINITY_BITS)
    truncated = lax.select(is_nan, lax.bitwise_or(bits, _QUIET_NAN_BIT), bits)
    noisy = lax.add(bits, _drawn(first, second, 16))
    chosen = lax.select(lax.lt(magnitude, _BF16_MAX_BITS), noisy, truncated)
    return lax.convert_element_type(lax.shift_right_logical(chosen, _u32(16)), np.uint16)


def round_at_site(x: jax.Array, first: jax.Array, second: jax.Array, *site: jax.Array) -> jax.Array:
    return round_stochastically(x, *at_site(first, second, site))


def rounded_bits(x: jax.Array, first: jax.Array, second: jax.Array, *site: jax.Array) -> jax.Array:
    """The bits of `round_at_site`'s result, as uint16."""
    return _upper_half(x, *_at_each_element(x, *at_site(first, second, site)))


def rounded_bits_in_one_op(
    x: jax.Array, first: jax.Array, second: jax.Array, *site: jax.Array
) -> jax.Array:
    """`rounded_bits` as a single op. Arrays of one shape share all that is outside that op."""
    from bf16lower_kernels.one_op import as_one_op

    def of_element(x: jax.Array, first: jax.Array, second: jax.Array, *site: jax.Array) -> Any:
        return _upper_half(x, *at_site(first, second, site))

    return as_one_op(of_element, x, *_at_each_element(x, first, second), *site)


def round_within_f32(
    x: jax.Array,
    first: jax.Array,
    second: jax.Array,
    *site: jax.Array,
    mantissa: int,
    largest: float,
    smallest_normal: float,
    has_subnormals: bool,
    by_value: bool = False,
) -> jax.Array:
    """One of each element's two neighbours in any format, as f32. A finite one stays finite.

    With `by_value`, the noise comes from an element's bits, and not from its index.
    """
    first, second = at_site(first, second, site)
    if by_value:
        first = lax.add(first, lax.mul(lax.bitcast_convert_type(x, _u32), _u32(_GOLDEN)))
    drawn = _drawn(first, second, 32) if by_value else noise(x, first, second, 32)
    size = lax.min(lax.abs(x), np.float32(largest))
    is_small = lax.lt(size, np.float32(smallest_normal))
    # The values below the normal ones are spaced as those just above are.
    lift = lax.select(is_small, lax.full_like(x, smallest_normal), lax.full_like(x, 0))
    bits = lax.bitcast_convert_type(lax.add(size, lift), _u32)
    dropped = lax.full_like(bits, 2 ** (23 - mantissa) - 1)
    if not has_subnormals:
        dropped = lax.select(is_small, lax.full_like(bits, 2**23 - 1), dropped)
    # Only the hash's upper bits are good, so the noise is scaled down, and not masked.
    random = lax.shift_right_logical(drawn, lax.clz(dropped))
    random = lax.bitwise_and(random, dropped)  # For a shift by 32.
    kept = lax.bitwise_and(lax.add(bits, random), lax.bitwise_not(dropped))
    rounded = lax.sub(lax.bitcast_convert_type(kept, np.float32), lift)
    return lax.select(lax.is_finite(x), jax.numpy.copysign(rounded, x), x)


def dither(x: jax.Array, mantissa: int) -> jax.Array:
    """f32 `x`, cut to that many bits at a threshold that each element's index decides. The
    thresholds of neighbours are spread evenly, so a small change in all shows in their sum."""
    index, _ = _at_each_element(x, *[jax.numpy.zeros((), _u32)] * 2)
    noisy = lax.add(
        lax.bitcast_convert_type(x, _u32), lax.shift_right_logical(index, _u32(9 + mantissa))
    )
    cut = lax.bitwise_and(noisy, _u32(2**32 - 2 ** (23 - mantissa)))
    is_ordinary = lax.lt(lax.abs(x), np.float32(2**15))  # Nothing overflows, in any format.
    return lax.select(is_ordinary, lax.bitcast_convert_type(cut, np.float32), x)


def saturate(x: jax.Array, limit: float) -> jax.Array:
    """Clamp the finite elements of `x` to ±`limit`."""
    bound = np.float32(limit)
    return lax.select(lax.is_finite(x), lax.clamp(-bound, x, bound), x)


def round_if(
    x: jax.Array, switches: jax.Array, word: jax.Array, exponent: int, mantissa: int, limit: float
) -> jax.Array:
    """f32 `x`, rounded to the nearest value of a format if that word of `switches` is not 0."""
    rounded = lax.reduce_precision(saturate(x, limit), exponent, mantissa)
    return lax.select(lax.dynamic_index_in_dim(switches, word, keepdims=False) != 0, rounded, x)


def word_of(key: jax.Array, word: int) -> jax.Array:
    return lax.index_in_dim(key, word, keepdims=False)


def fill_mantissa(x: jax.Array, words: jax.Array, free: int) -> jax.Array:
    """f32 `x`, whose last `free` bits are 0, with the first bits of `words` there."""
    filling = lax.shift_right_logical(words, _u32(32 - free))
    bits = lax.bitwise_or(lax.bitcast_convert_type(x, _u32), filling)
    return lax.bitcast_convert_type(bits, np.float32)


def widen_bits(x: jax.Array) -> jax.Array:
    """bf16 `x` as f32, in a way that no compiler cancels against a cast back."""
    bits = lax.bitcast_convert_type(x, np.uint16).astype(_u32)
    return lax.bitcast_convert_type(lax.shift_left(bits, _u32(16)), np.float32)
