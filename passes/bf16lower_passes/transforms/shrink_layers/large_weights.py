"""Cast a weight that is large beside all else a slice at a time, so that it has no whole copy."""

from collections.abc import Callable

from bf16lower_passes.analysis.memory import Room
from bf16lower_passes.analysis.memory.sizes import whole_bytes
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.ir.nodes import Node, Place, Value
from bf16lower_passes.ir.op_table import ELEMENTWISE, VIEWS, Role
from bf16lower_passes.ir.walks import origin
from bf16lower_passes.rewrites.copies import rewire
from bf16lower_passes.rewrites.tiling.rows import Tiling

_SMALLEST_COPY = 2**24
_SLICE_BYTES = 2**21
_LARGE_SHARE = 1 / 3  # Of the room for temporaries.
_REASON = Reason("weights-sliced", "its weights are cast a slice at a time, and have no whole copy")


def cast_in_slices(program: Program, products: Callable[[], list[Node]], room: Room) -> None:
    if not any(_is_large_copy(node.output) for node in program.with_role(Role.CAST)):
        return
    found = [(n, v) for n in products() for v in n.inputs if _is_large_copy(v)]
    least = _LARGE_SHARE * max(room.goal, room.largest_array if room.is_short else 0)
    for product, weights in found if room.is_tight else ():
        if product.outputs and whole_bytes(weights) >= max(least, whole_bytes(product.output) / 2):
            _slice(program, product, weights)


def _is_large_copy(value: Value) -> bool:
    if value.size < _SMALLEST_COPY // 4 or whole_bytes(value) < _SMALLEST_COPY:
        return False
    stored = origin(value, VIEWS)
    is_copy = stored.dtype != value.dtype and stored.size == value.size
    return is_copy and stored.producer.role is Role.ARGUMENT


def _slice(program: Program, product: Node, weights: Value) -> None:
    place, views, value = Place.before(product), [], weights
    while (node := value.producer).role is not Role.ARGUMENT:
        views.append(node)
        value = node.inputs[0]
    own: list[Node] = []
    for node in reversed(views):
        if node.role is not Role.LINK:
            own.append(program.clone(place, node, [value], [node.output.handle.type]))
            value = own[-1].output
    axis = max(range(len(value.shape)), key=value.shape.__getitem__)
    rewire(program, product, [(weights, value)])
    (other,) = (each for each in product.inputs if each is not value)
    # Where the other operand is cut too, so is what only it is made from.
    choices = ([*_private_ops(other), *own, product], [*own, product])
    if tiling := next(
        filter(None, (Tiling.along(program, ops, value, axis) for ops in choices)), None
    ):
        program.record("rewritten", product, _REASON)
        tiling.apply(program, tiling.step_for(_SLICE_BYTES / whole_bytes(weights)))
    program.erase_unused([weights])


def _private_ops(value: Value) -> list[Node]:
    """The elementwise ops and views that lead only to `value`'s reader, in order."""
    found, values = [], [value]
    for each in values:
        node = each.producer
        is_light = node.role in ELEMENTWISE | {Role.LAYOUT, Role.COMPARE}
        if (
            is_light
            and len(each.users) == 1
            and each.size == value.size
            and each.block is value.block
        ):
            found.append(node)
            values += node.inputs
    return found[::-1]
