"""The number formats that a value may be rounded to."""

import math
from dataclasses import dataclass

import ml_dtypes

_NUMPY_NAMES = {"i1": "bool", "complex<f32>": "complex64", "complex<f64>": "complex128"}


def numpy_name(dtype: str) -> str:
    """For a dtype as MLIR spells it."""
    spelt = dtype.replace("f", "float").replace("i", "int").replace("E", "_E").lower()
    return _NUMPY_NAMES.get(dtype, spelt)


@dataclass(frozen=True)
class Format:
    """A floating-point format that is narrower than f32."""

    dtype: str  # Of the arrays that hold it, as MLIR spells it.
    exponent_bits: int
    mantissa_bits: int  # Without the leading 1.
    largest: float  # The largest finite value.
    smallest_normal: float
    has_subnormals: bool = True

    @classmethod
    def of(cls, dtype: str) -> "Format":
        name = numpy_name(dtype)
        info = ml_dtypes.finfo(getattr(ml_dtypes, name, name))
        return cls(dtype, info.nexp, info.nmant, float(info.max), float(info.smallest_normal))

    @classmethod
    def cut_from_f32(cls, exponent_bits: int, mantissa_bits: int) -> "Format":
        """What `reduce_precision` leaves."""
        exponent_bits, mantissa_bits = min(exponent_bits, 8), min(mantissa_bits, 23)
        bias = 2 ** (exponent_bits - 1) - 1
        largest = math.ldexp(2 - 2.0**-mantissa_bits, bias)
        return cls("f32", exponent_bits, mantissa_bits, largest, 2.0 ** (1 - bias), False)

    @property
    def name(self) -> str:
        """As a user knows it."""
        if self.dtype == "f32":
            return f"{1 + self.exponent_bits + self.mantissa_bits}-bit"
        return self.dtype if self.dtype == "bf16" else numpy_name(self.dtype)

    @property
    def bytes(self) -> int:
        return 4 if self.dtype == "f32" else (1 + self.exponent_bits + self.mantissa_bits) // 8

    @property
    def spacing(self) -> float:
        """The most that neighbouring normal values differ by, as a share of either."""
        return 2.0**-self.mantissa_bits

    @property
    def smallest(self) -> float:
        """The least positive value, and so the spacing near zero."""
        return self.smallest_normal * (self.spacing if self.has_subnormals else 1)

    @property
    def largest_exact_integer(self) -> int:
        """Every whole number up to this one has a value of its own."""
        return 2 << self.mantissa_bits


_EIGHT_BITS = ("f8E4M3FN", "f8E5M2", "f8E4M3FNUZ", "f8E5M2FNUZ", "f8E4M3B11FNUZ")
FORMATS = {dtype: Format.of(dtype) for dtype in ("bf16", "f16", *_EIGHT_BITS)}
BF16, F16 = FORMATS["bf16"], FORMATS["f16"]
# By the name that `Policy.compute` takes.
COMPUTE_FORMATS = {"bfloat16": BF16, "float16": F16}
