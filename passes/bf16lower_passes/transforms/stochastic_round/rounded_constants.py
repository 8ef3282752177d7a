"""Restore, or warn of, a decay rate that was rounded to bf16 before the passes saw it."""

import ml_dtypes
import numpy as np

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.analysis.small_steps import LARGEST_STEP, SCALAR_VIEWS
from bf16lower_passes.analysis.state import State
from bf16lower_passes.decisions import Reason
from bf16lower_passes.ir.nodes import Node, Place, Value
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import origin, other_input

_REMEDY = "write the constant as a Python float or in f32, and lower with precision_lower"
Repair = tuple[Node, int, float]  # A product, which of its inputs is the rate, and its true value.


def find_repairs(program: Program, state: State) -> list[Repair]:
    """In `a·old + b·new`, a rounded `b` still tells what `a` was: 1 − b. Records each finding."""
    known = program.scalars.known
    repairs = []
    for value in state.path:
        product = value.producer
        if product.name != "multiply":
            continue
        for index, rate in enumerate(product.inputs):
            a = known.get(rate, 0)
            if not 1 - LARGEST_STEP <= a <= 1 or other_input(product, rate) not in state.path:
                continue
            source = origin(rate, SCALAR_VIEWS)
            is_literal = source.producer.role is Role.CONSTANT and source.dtype == "bf16"
            fitting = [b for b in _other_weights(value, known) if b > 0 and _bf16(1 - b) == a]
            path = state.pieces_and_bits(value)[0][0].name
            if is_literal and fitting and 1 - fitting[0] != a:
                repairs.append((product, index, 1 - fitting[0]))
                code = "constant-restored"
                text = (
                    f"a decay rate was rounded to {a:.6g}, and is restored to {1 - fitting[0]:.6g}"
                )
            elif a == 1:
                code = "decay-of-one"
                text = "state is multiplied by exactly 1, perhaps a rate that was rounded to bf16"
            elif is_literal and not fitting:
                code = "constant-rounded"
                text = (
                    f"state is multiplied by {a:.6g}, a constant that was already rounded to bf16"
                )
            else:
                continue
            program.record("warning", product, Reason(code, text, _REMEDY), path=path)
    return repairs


def apply_repairs(program: Program, repairs: list[Repair]) -> None:
    for product, index, rate in repairs:
        old, place = product.inputs[index], Place.before(product)
        if old.dtype == "f32" and old.is_static:
            scalar = program.constant(place, np.float32(rate))
            program.set_input(product, index, program.broadcast(place, scalar, old.shape))
            program.erase_unused([old])


def _other_weights(term: Value, known: dict[Value, float]) -> list[float]:
    """The constant factors of the terms that `term` is added to."""
    added = [other_input(user, term) for user in term.users if user.name == "add"]
    products = [origin(value, SCALAR_VIEWS).producer for value in added]
    return [known[v] for p in products if p.name == "multiply" for v in p.inputs if v in known]


def _bf16(number: float) -> float:
    return float(ml_dtypes.bfloat16(number))
