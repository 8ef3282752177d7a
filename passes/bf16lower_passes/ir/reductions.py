"""What a reduction computes. `Role.SUM` is not enough for a rewrite: it also covers products, and
any start value."""

from bf16lower_passes.ir.graph import combiner
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import VIEWS, Role
from bf16lower_passes.ir.semantics import splat_value
from bf16lower_passes.ir.walks import origin

_IDEMPOTENT = frozenset({"maximum", "minimum", "and", "or"})
_NEUTRAL = {"add": 0, "xor": 0, "multiply": 1}


def starts_at(node: Node, number: float) -> bool:
    """Whether the start value of a reduction or a pooling op is the constant `number`."""
    start = origin(node.inputs[-1], VIEWS).producer  # `Scalars` would walk the whole program.
    return start.role is Role.CONSTANT and splat_value(start) == number


def is_plain_sum(node: Node) -> bool:
    """Whether `node` is a `reduce` that only adds up its operand's elements."""
    return node.name == "reduce" and combiner(node) == "add" and starts_at(node, 0)


def can_regroup(node: Node) -> bool:
    """Whether a `reduce` or a `reduce_window` may take its elements in any order, and in groups
    that each begin with its start value."""
    how = combiner(node)
    return how in _IDEMPOTENT or (how == "add" and starts_at(node, 0))


def has_neutral_start(node: Node) -> bool:
    """XLA may take in a reduction's start value any number of times, and the operand's shape
    decides how many. A reduction of several arrays is an argmax or the like."""
    how = combiner(node)
    if how in _NEUTRAL:
        return starts_at(node, _NEUTRAL[how])
    return how in _IDEMPOTENT or len(node.outputs) > 1
