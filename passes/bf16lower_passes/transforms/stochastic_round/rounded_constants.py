"""Warn of a decay rate that was rounded to the state's format before the passes saw it.

It stays as written: `a·old + b·new` may be an average, or a weight decay beside a learning rate.
"""

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.state import State
from bf16lower_passes.analysis.state.small_steps import LARGEST_STEP
from bf16lower_passes.decisions import Reason
from bf16lower_passes.formats import FORMATS
from bf16lower_passes.ir.op_table import VIEWS, Role
from bf16lower_passes.ir.walks import origin, other_input

_REMEDY = "if it is a decay rate, write it as a Python float or in f32, and use precision_lower"
# Rounding moves the complement of a rate that is so many spacings below 1 by about 5%.
_SAFE_SPACINGS = 5.12


def warn_of_rounded_rates(program: Program, state: State) -> None:
    known, format = program.scalars.known, FORMATS[state.dtype]
    name = format.name
    for value in state.path:
        product = value.producer
        for rate in product.inputs if product.name == "multiply" else ():
            a = known.get(rate, 0)
            if not 1 - LARGEST_STEP <= a <= 1 or other_input(product, rate) not in state.path:
                continue
            source = origin(rate, VIEWS)
            is_literal = source.producer.role is Role.CONSTANT and source.dtype == state.dtype
            if a == 1 and source.dtype == state.dtype:
                code = "decay-of-one"
                text = (
                    f"state is multiplied by exactly 1, perhaps a rate that was rounded to {name}"
                )
            elif is_literal and a > 1 - _SAFE_SPACINGS * format.spacing:
                code = "constant-rounded"
                text = (
                    f"state is multiplied by {a:.6g}, a constant that is rounded to {name} already"
                )
            else:
                continue
            path = state.pieces_and_bits(value)[0][0].name
            program.record("warning", product, Reason(code, text, _REMEDY), path=path)
