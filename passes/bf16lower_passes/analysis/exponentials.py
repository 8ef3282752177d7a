"""Which exponentials and logs magnify the error of their input."""

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import VIEWS, Role
from bf16lower_passes.ir.walks import downstream, origin, results_of, with_roles


def magnifies_errors(program: Program, node: Node) -> bool:
    return node.role is Role.EXPONENTIAL and not _is_in_sigmoid(program, node)


def softmax_inputs(program: Program) -> set[Value]:
    """What a softmax, a log-softmax or a logsumexp reads, before and after its shift."""
    maxima = downstream(results_of(program.with_role(Role.EXTREME)), _keeps_maximum)
    found: set[Value] = set()
    for node in program.with_role(Role.EXPONENTIAL):
        if node.name != "exponential":
            continue
        shifted = origin(node.inputs[0], VIEWS)
        sides = shifted.producer.data
        powers = downstream([node.output], with_roles(VIEWS))
        users = [user for power in powers for user in power.users]
        if shifted.producer.name in ("add", "subtract") and not maxima.isdisjoint(sides):
            found.update(origin(side, VIEWS) for side in (shifted, *sides))
        elif any(u.role is Role.SUM for u in users) and any(u.name == "divide" for u in users):
            found.add(shifted)
    return found


def _keeps_maximum(node: Node, _: Value) -> bool:
    return node.role in (*VIEWS, Role.SELECT) or node.name in ("maximum", "negate")


def _is_in_sigmoid(program: Program, exponential: Node) -> bool:
    """1 / (1 + e) on its own is as accurate as its input, and so is select(1, e) / (1 + e)."""
    known, power = program.scalars.known, exponential.output

    def is_side_of_fraction(node: Node) -> bool:
        side = {"select": 0, "add": 1}.get(node.name)
        if side is None or any(known.get(value) != 1 for value in node.data if value is not power):
            return False
        return all(u.name == "divide" and u.inputs[side] is node.output for u in node.output.users)

    is_denominator = any(user.name == "add" for user in power.users)
    return (
        exponential.name == "exponential"
        and is_denominator
        and all(map(is_side_of_fraction, power.users))
    )
