"""Elementary functions of f32 vectors, within a few units of the last place."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from bf16lower_kernels.native.language import F32, I32, Value, constant, fma, larger, smaller, where

ROUNDER = 1.5 * 2.0**23  # Added to a small number, it leaves the nearest integer in the low bits.
_LN2_HIGH = 355 / 512  # It has few bits, so its multiples are exact.


def _fitted(function: Callable[[np.ndarray], np.ndarray], degree: int, *ends: float) -> list[float]:
    """The coefficients of a polynomial that is close to it between the ends, the highest first."""
    series = np.polynomial.Chebyshev.interpolate(function, degree, ends)
    return list(map(float, series.convert(kind=np.polynomial.Polynomial).coef[::-1]))


def _each(function: Callable[[float], float], x: np.ndarray) -> np.ndarray:
    return np.array(list(map(function, x)))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    first, *others = coefficients
    return functools.reduce(lambda total, each: fma(total, x, each), others, constant(first))


# Twice (eˣ − 1) / x, since the power of two that follows is halved to keep it in range.
_EXPM1 = _fitted(lambda x: 2 * np.expm1(x) / x, 5, -math.log(2) / 2, math.log(2) / 2)
_TANH = _fitted(lambda square: np.tanh(square**0.5) / square**0.5, 5, 0, 0.55**2)
_ERF = _fitted(lambda square: _each(math.erf, square**0.5) / square**0.5, 5, 0, 0.75**2)
# erfc(x) · exp(x²) / t, as a function of t = 1 / (1 + x / 2), up to where erfc underflows.
_ERFC = _fitted(lambda t: _each(math.erfc, 2 / t - 2) * np.exp((2 / t - 2) ** 2) / t, 9, 1 / 6, 1)


def exp(x: Value) -> Value:
    x = smaller(89.0, larger(-87.3, x))
    rounded = fma(x, 1 / math.log(2), ROUNDER + 126)
    whole = rounded - (ROUNDER + 126)
    rest = fma(whole, _LN2_HIGH - math.log(2), fma(whole, -_LN2_HIGH, x))
    return _polynomial(rest, [*_EXPM1, 2.0]) * (rounded.bits_as(I32) << 23).bits_as(F32)


def tanh(x: Value) -> Value:
    size = 1 - 2 / (exp(2 * abs(x)) + 1)
    return where(abs(x) < 0.55, x * _polynomial(x * x, _TANH), _with_sign_of(x, size))


def erf(x: Value) -> Value:
    return where(abs(x) < 0.75, x * _polynomial(x * x, _ERF), _with_sign_of(x, 1 - _tail(abs(x))))


def erfc(x: Value) -> Value:
    tail = _tail(abs(x))
    return where(x < 0, 2 - tail, tail)


def _tail(size: Value) -> Value:
    t = 1 / fma(size, 0.5, 1.0)
    return exp(-size * size) * t * _polynomial(t, _ERFC)


def _with_sign_of(x: Value, size: Value) -> Value:
    return (size.bits_as(I32) | x.bits_as(I32) & -(2**31)).bits_as(F32)
