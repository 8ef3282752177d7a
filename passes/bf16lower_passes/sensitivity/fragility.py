"""Find the 16-bit ops from which a widened region grows, and say why each is fragile."""

from bf16lower_passes.analysis.cancellation import Cancellations
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import ELEMENTWISE, MOVEMENT, NO_16_BIT_KERNEL, Role
from bf16lower_passes.ir.walks import downstream, origin, repeats
from bf16lower_passes.rewrites.retype import is_edge


def sensitive_ops(program: Program, dtype: str) -> dict[Node, str]:
    """Ops that magnify the error of their inputs, so that what feeds them needs f32 too."""
    found = {}
    for node in program.in_order():
        if not node.outputs or node.output.dtype != dtype:
            continue
        if magnifies_errors(program, node):
            found[node] = "exp and log, as in a softmax or a loss, magnify rounding errors"
        elif node.name in NO_16_BIT_KERNEL:
            found[node] = "a factorization or solve has no 16-bit kernel"
    for cancellation in program.analysis(Cancellations).found:
        if cancellation.difference.output.dtype == dtype:
            found[cancellation.difference] = "the two sides of a difference cancel"
    return found


def accumulating_ops(program: Program, dtype: str) -> dict[Node, str]:
    """Ops that lose bits of their own making, whatever their inputs."""
    found = {}
    for node in program.in_order():
        if node.outputs and node.output.dtype == dtype:
            if node.role is Role.SCATTER_ADD or (node.role is Role.SUM and _is_long(node)):
                found[node] = "a long sum loses its small terms"
            elif node.is_carry and (adds := _only_added_to(node)):
                found.update(dict.fromkeys([node, *adds], "a loop's accumulator loses small terms"))
    return found | _casts_round_f32_statistics(program, dtype)


def _is_long(node: Node) -> bool:
    return node.name != "reduce" or node.inputs[0].size > node.output.size


def magnifies_errors(program: Program, node: Node) -> bool:
    return node.role is Role.EXPONENTIAL and not _is_in_sigmoid(program, node)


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


def _only_added_to(carry: Node) -> list[Node]:
    """The additions that take a carry round its loop, if nothing else in the body reads it."""
    value = carry.outputs[1]
    adds: list[Node] = []
    while value is not carry.inputs[1]:
        if len(value.users) != 1:
            return []
        (user,) = value.users
        if user.name != "add" and not (user.name == "subtract" and user.inputs[0] is value):
            return _through_inner_loop(user, carry, adds)
        adds.append(user)
        value = user.output
    # The new total may be stacked, as a running sum is, but feeds nothing else.
    is_private = all(user is carry or user.role in MOVEMENT for user in value.users)
    return adds if is_private else []


def _through_inner_loop(user: Node, carry: Node, adds: list[Node]) -> list[Node]:
    hands_on = user.is_carry and user is not carry and user.outputs[2] is carry.inputs[1]
    return [*adds, user] if hands_on and _only_added_to(user) else []


def _casts_round_f32_statistics(program: Program, dtype: str) -> dict[Node, str]:
    """JAX computes a 16-bit sum, mean or variance in f32 by itself, between two casts. What is
    done with it next is fragile, and so is what it was summed from."""

    def is_light(node: Node, _: Value) -> bool:
        is_f32 = bool(node.outputs) and node.output.dtype == "f32"
        return is_f32 and (node.role in ELEMENTWISE or node.role in MOVEMENT) and not repeats(node)

    def is_statistic(node: Node) -> bool:
        return node.role is Role.SUM or node.role is Role.FACTORIZATION

    widening = [
        node
        for node in program.with_role(Role.CAST)
        if (node.inputs[0].dtype, node.output.dtype) == (dtype, "f32") and not is_edge(node)
    ]
    fed = downstream([node.output for node in widening], is_light)
    statistics = {user for value in fed for user in value.users if is_statistic(user)}
    results = [value for node in statistics for value in node.outputs if value.is_float]
    derived = downstream(results, lambda node, value: is_light(node, value) or is_statistic(node))
    sources = {origin(value, MOVEMENT).producer for node in statistics for value in node.data}
    narrowing = {
        user
        for value in derived
        for user in value.users
        if user.role is Role.CAST and user.output.dtype == dtype and not is_edge(user)
    }
    reason = "a sum or a statistic would be rounded before it is used"
    return dict.fromkeys(narrowing | sources.intersection(widening), reason)
