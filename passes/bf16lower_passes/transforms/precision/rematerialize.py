"""Save only a matmul's 16-bit result for the backward pass, and rebuild what follows from it."""

from collections import defaultdict
from collections.abc import Iterable

from bf16lower_passes.analysis.exponentials import magnifies_errors
from bf16lower_passes.analysis.keep import Keep
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.ir.nodes import Node, Place, Value
from bf16lower_passes.ir.op_table import ELEMENTWISE, FLOAT_BYTES, VIEWS, Role
from bf16lower_passes.ir.walks import origin, repeats, walk
from bf16lower_passes.transforms.precision.activation_selection import FEWEST_ELEMENTS

LONG_LIFE = 3  # A value is saved if this many contractions run between it and a use.


def rematerialize_saved(
    program: Program, stored: Iterable[Value], keep: Keep, operands_too: bool
) -> None:
    """`operands_too` also rebuilds what a later contraction reads, at the cost of one more pass."""
    # For each value that elementwise ops compute from one stored value and small ones: which.
    roots = {value: value for value in stored if value.size >= FEWEST_ELEMENTS}
    clock: dict[Node, int] = {}
    late: dict[Value, list[tuple[Node, Value]]] = defaultdict(list)
    now = 0
    for node in program.in_order() if roots else ():
        now += node.role is Role.CONTRACTION
        clock[node] = now
        sources = {roots[value] for value in node.inputs if value in roots}
        old = {root for root in sources if now - clock[root.producer] >= LONG_LIFE}
        is_reader = operands_too and node.role is Role.CONTRACTION
        if not sources or not (is_reader or _is_cheap(program, node)) or keep.covers(node):
            continue
        for value in dict.fromkeys(node.inputs):
            is_late = roots.get(value) in old and value.block is node.block
            if is_late and not _only_casts_back(node, value, roots[value]):
                late[roots[value]].append((node, value))
        if (
            len(sources) == 1
            and not (old or is_reader)
            and all(v in roots or _is_small(v) for v in node.inputs)
        ):
            (root,) = sources
            if root.block is node.block:
                roots[node.output] = root
    for root, uses in late.items():
        saved = {origin(value) for _, value in uses}
        if sum(FLOAT_BYTES.get(value.dtype, 1) for value in saved) > FLOAT_BYTES[root.dtype]:
            _rebuild(program, root, uses, roots)


def _is_cheap(program: Program, node: Node) -> bool:
    if node.role is Role.LAYOUT:
        return node.name != "custom_call" and not repeats(node)
    is_pointwise = node.role in ELEMENTWISE or node.role is Role.COMPARE
    return is_pointwise and not magnifies_errors(program, node)


def _only_casts_back(node: Node, value: Value, root: Value) -> bool:
    """Whether `root` was widened only to be narrowed again, as on its way into a loop's stack.

    XLA drops such casts, and a barrier would keep it from pipelining a sum of `root`.
    """
    while node.role is Role.LAYOUT and len(node.output.users) == 1:
        (node,) = node.output.users
    views = (Role.LAYOUT, Role.CAST)
    is_narrowed = node.role is Role.CAST and node.output.dtype == root.dtype
    return is_narrowed and origin(value, views) is origin(root, views)


def _is_small(value: Value) -> bool:
    return 16 * origin(value, VIEWS).size <= value.size or not value.shape


def _rebuild(
    program: Program, root: Value, uses: list[tuple[Node, Value]], roots: dict[Value, Value]
) -> None:
    text = "only its result is saved for the backward pass, and the rest is rebuilt from that"
    program.record("rewritten", origin(root).producer, Reason("rematerialized", text))

    def sources(value: Value) -> list[Value]:
        return [] if value is root else [each for each in value.producer.inputs if each in roots]

    needed = set(walk((value for _, value in uses), sources))
    place = Place.before(uses[0][0])
    copies = {root: program.barrier(place, root)}  # Or XLA would merge the two computations.
    for value in sorted(needed - {root}, key=lambda value: value.producer.order):
        inputs = [copies.get(each, each) for each in value.producer.inputs]
        copies[value] = program.clone(place, value.producer, inputs, [value.handle.type]).output
    for user, value in uses:
        program.replace(value, copies[value], [user])
    program.erase_unused(needed)
