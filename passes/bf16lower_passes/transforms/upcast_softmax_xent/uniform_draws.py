"""Give a 16-bit uniform draw the random bits that were cut from it.

JAX draws 32 bits, keeps 7 (or 10) as the mantissa of a number in [1, 2), and subtracts 1. Under a
`log`, as in Gumbel noise, that leaves no tail, and against a threshold it is 0 too often. The finer
draw agrees with the coarse one in those first bits.
"""

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node, Place, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import origin
from bf16lower_passes.rewrites.kernel_calls import call_kernel

_CUTS = ("or", "shift_right_logical", "convert")


def random_bits_behind(program: Program, node: Node) -> Value | None:
    """The 32-bit words from which `node` makes a draw in [0, 1), if it does."""
    if node.name != "subtract" or program.scalars.known.get(node.inputs[1]) != 1:
        return None
    bitcast = node.inputs[0].producer
    if bitcast.name != "bitcast_convert" or bitcast.inputs[0].producer.name != "or":
        return None
    bits = bitcast.inputs[0]
    while bits.dtype != "ui32" and bits.producer.name in _CUTS:
        bits = bits.producer.inputs[0]
    is_whole = bits.dtype == "ui32" and bits.shape == node.output.shape
    is_random = origin(bits).producer.role is not Role.CONSTANT
    return bits if is_whole and is_random and bits.block is node.block else None


def refine(program: Program, subtraction: Node, bits: Value, dtype: str) -> None:
    """`subtraction` is in f32 by now."""
    from bf16lower_kernels.rounding import fill_mantissa

    inputs = [subtraction.inputs[0], bits]
    place = Place.before(subtraction)
    (fine,) = call_kernel(program, place, fill_mantissa, inputs, free=16 if dtype == "bf16" else 13)
    program.set_input(subtraction, 0, fine)
