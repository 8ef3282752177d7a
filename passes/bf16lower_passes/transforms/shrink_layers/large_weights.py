"""Cast a weight that is large beside all else a slice at a time, so that it has no whole copy."""

from collections.abc import Callable

from bf16lower_passes.analysis.memory import Room
from bf16lower_passes.analysis.memory.sizes import whole_bytes
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.exact import Rewrite, exact
from bf16lower_passes.ir.nodes import Node, Place, Value
from bf16lower_passes.ir.op_table import ELEMENTWISE, VIEWS, Role
from bf16lower_passes.ir.walks import origin, walk
from bf16lower_passes.rewrites.copies import copy_ops, ops_behind, rewire
from bf16lower_passes.rewrites.tiling.one_hot import scatter_as_one_hot
from bf16lower_passes.rewrites.tiling.rows import ALIGNED, Tiling

_SMALLEST_COPY = 2**24
_SLICE_BYTES = 2**21
_LIGHT, _MOST_REBUILT = ELEMENTWISE | {Role.LAYOUT, Role.COMPARE}, 48
_LARGE_SHARE = 1 / 6  # Of the peak.
_REASON = Reason("weights-sliced", "its weights are cast a slice at a time, and have no whole copy")


@exact(Rewrite.WEIGHT_SLICES)
def cast_in_slices(program: Program, products: Callable[[], list[Node]], room: Room) -> None:
    if not any(_is_large_copy(node.output, True) for node in program.with_role(Role.CAST)):
        return
    # Only a budget is worth casting them again in each step of a loop.
    found = [
        (node, value)
        for node in products()
        for value in node.inputs
        if node.inputs.count(value) == 1 and _is_large_copy(value, in_loops=room.is_short)
    ]
    least = 2 * room.largest_array if room.is_short else _LARGE_SHARE * room.peak
    for product, weights in found if room.is_tight else ():
        if product.outputs and whole_bytes(weights) >= max(least, whole_bytes(product.output) / 2):
            _slice(program, product, weights)


def _is_large_copy(value: Value, in_loops: bool) -> bool:
    if whole_bytes(value) < _SMALLEST_COPY:
        return False
    stored = _views(value)[-1]
    is_copy = stored.dtype != value.dtype and stored.size == value.size
    is_weight = origin(stored).producer.role is Role.ARGUMENT
    return is_copy and is_weight and (in_loops or stored.block is value.block)


def _views(value: Value) -> list[Value]:
    """It, and what it is a view or a cast of in turn, as far back as its block can see."""

    def source(each: Value) -> list[Value]:
        node = each.producer
        is_handed = node.is_invariant and node.name in ("while", "optimization_barrier")
        return node.inputs[:1] if node.role in VIEWS or is_handed else []

    return walk([value], source)


def _slice(program: Program, product: Node, weights: Value) -> None:
    views = _views(weights)
    place, value, own = Place.before(product), views[-1], []
    for view in reversed(views[:-1]):
        if view.producer.role is not Role.LINK:
            own.append(program.clone(place, view.producer, [value], [view.handle.type]))
            value = own[-1].output
    rewire(program, product, [(weights, value)])
    axis = max(range(len(value.shape)), key=value.shape.__getitem__)
    tiling = Tiling.along([*own, product], value, axis)
    (other,) = (each for each in product.inputs if each is not value)
    if tiling and None not in tiling.splits[product].inputs and whole_bytes(other) > _SLICE_BYTES:
        rebuilt = _private_copy(program, product, other)
        tiling = Tiling.along([*own, *rebuilt, product], value, axis) or tiling
    if tiling:
        program.record("rewritten", product, _REASON)
        tiling.apply(program, tiling.step_for(_SLICE_BYTES / whole_bytes(weights), ALIGNED))
    program.erase_unused([weights, other])


def _private_copy(program: Program, reader: Node, value: Value) -> list[Node]:
    """Give `reader` elementwise ops of its own for `value`, which then need not exist whole."""

    def is_light(each: Value) -> bool:
        return (
            each.size == value.size and each.block is value.block and each.producer.role in _LIGHT
        )

    def chain() -> list[Value]:
        found = walk([value], lambda each: each.producer.inputs if is_light(each) else ())
        return found if len(found) <= _MOST_REBUILT else [value]

    for scatter in [v.producer for v in chain()[1:] if v.producer.role is Role.SCATTER_ADD]:
        scatter_as_one_hot(program, scatter)
    sources = [each for each in chain() if not is_light(each)]
    ops, _ = ops_behind(program, reader.block, [value], sources)
    copies: dict[Value, Value] = {}
    copy_ops(program, Place.before(reader), ops, copies)
    rewire(program, reader, copies.items())
    return [copy.producer for copy in copies.values()]
