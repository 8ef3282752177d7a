"""Tell the casts to 16 bits that a program makes on purpose from those that only match types."""

from bf16lower_passes.analysis.arithmetic import Arithmetic
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import SUMS_OF_TWO, Role
from bf16lower_passes.ir.walks import downstream


def is_deliberate(cast: Node, arithmetic: Arithmetic) -> bool:
    """Whether the program subtracts the cast's result from its source, returns it or stores it."""

    def views(node: Node, _: Value) -> bool:
        return node.role in (Role.LAYOUT, Role.CAST) or arithmetic.is_negation(node)

    source = arithmetic.term(cast.inputs[0]).core
    for value in downstream([cast.output], views):
        for user in value.users:
            if user.name in SUMS_OF_TWO and all(t.core is source for t in arithmetic.terms(user)):
                return True
            is_stored = user.name in ("dynamic_update_slice", "scatter") or user.is_carry
            if (is_stored or user.name == "func.return") and value.dtype == cast.output.dtype:
                return True
    return False
