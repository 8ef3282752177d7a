"""A float that is bitcast may be no number at all, such as a token id packed beside activations."""

from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import MOVEMENT, Role
from bf16lower_passes.ir.walks import with_roles
from bf16lower_passes.sensitivity.rule import Facts, Need, Rule

_moves = with_roles(MOVEMENT | {Role.SELECT, Role.COLLECTIVE_MOVE})


def bitcasts(facts: Facts) -> list[Node]:
    return [node for node in facts.program.with_role(Role.OTHER) if node.name == "bitcast_convert"]


# Even widening may flush a subnormal or change a NaN's payload, so 16-bit values are pinned.
RULES = [
    Rule(
        "bits", text, need, bitcasts, _moves, "pin", remedy="keep the bits in an array of their own"
    )
    for text, need in [
        ("comes from a bitcast, so each of its bits counts", Need.EXACT_RESULTS),
        ("goes to a bitcast, so each of its bits counts", Need.EXACT_INPUTS),
    ]
]
