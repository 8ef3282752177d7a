"""The number formats that a value may be rounded to."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    """A floating-point format that is narrower than f32."""

    dtype: str  # As MLIR spells it.
    exponent_bits: int
    mantissa_bits: int  # Without the leading 1.
    largest: float  # The largest finite value.

    @property
    def largest_exact_integer(self) -> int:
        """Every whole number up to this one has a value of its own."""
        return 2 << self.mantissa_bits


BF16 = Format("bf16", exponent_bits=8, mantissa_bits=7, largest=3.3895313892515355e38)
F16 = Format("f16", exponent_bits=5, mantissa_bits=10, largest=65504.0)
FORMATS = {format.dtype: format for format in (BF16, F16)}
# By the name that `Policy.compute` takes.
COMPUTE_FORMATS = {"bfloat16": BF16, "float16": F16}
_NUMPY_NAMES = {"i1": "bool", "complex<f32>": "complex64", "complex<f64>": "complex128"}


def numpy_name(dtype: str) -> str:
    """For a dtype as MLIR spells it."""
    spelt = dtype.replace("f", "float").replace("i", "int").replace("E", "_E").lower()
    return _NUMPY_NAMES.get(dtype, spelt)
