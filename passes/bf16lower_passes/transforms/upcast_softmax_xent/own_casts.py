"""Tell the casts to 16 bits that a program makes on purpose from those that only match types."""

from bf16lower_passes.analysis.arithmetic import Arithmetic
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.ir.walks import downstream, with_roles

_HOLDERS = frozenset({"func.return", "dynamic_update_slice", "scatter"})


def is_deliberate(cast: Node, arithmetic: Arithmetic) -> bool:
    """Whether the program subtracts the cast's result from its source, returns it or stores it."""
    views = downstream([cast.output], with_roles({Role.LAYOUT}))
    users = (user for view in views for user in view.users)
    is_held = any(user.name in _HOLDERS or user.is_carry for user in users)
    return is_held or arithmetic.is_subtracted_from_source(cast)
