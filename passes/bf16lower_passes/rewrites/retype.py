"""Move a set of nodes from one element type to another, with casts at its edges."""

from collections.abc import Callable, Collection

from jaxlib.mlir import ir

from bf16lower_passes.analysis.host_memory import host_values
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import MULTIPLIED_IN_F32, Reason
from bf16lower_passes.formats import FORMATS
from bf16lower_passes.ir.builder import Builder
from bf16lower_passes.ir.contraction import highest_precision
from bf16lower_passes.ir.nodes import Block, Mark, Node, Place, Value, is_edge
from bf16lower_passes.ir.op_table import MOVEMENT, RETYPABLE, Role
from bf16lower_passes.ir.walks import is_ranking, origin, readers, walk

Cast = Callable[[Place, Value], Value]
# For a product whose operands go through `widen_rounded`.
EMULATED = Reason(MULTIPLIED_IN_F32, "its rounded operands are multiplied in f32 on this CPU")


def can_retype(node: Node) -> bool:
    """Whether `node` means the same at another float width."""
    if node.role is Role.LINK:
        return node.name != "func.call"
    if is_ranking(node):
        return all(can_retype(inner) or not inner.data for inner in _comparator(node, False))
    if node.name == "custom_call" and node.attribute("operand_layouts") is not None:
        return False
    return node.role in RETYPABLE and all(
        value.dtype == node.output.dtype for block in node.regions for value in block.arguments
    )


def _comparator(ranking: Node, whole: bool) -> list[Node]:
    """The ops in a ranking's region. With `whole`, its arguments and its terminator too."""
    nodes = []
    for block in ranking.regions:
        nodes += [block.terminator, *(v.producer for v in block.arguments)] if whole else []
        inner = block.terminator.previous
        while inner is not None:
            nodes += [inner] if inner.role is not Role.CONSTANT else []
            inner = inner.previous
    return nodes


def marked_cast(editor: Builder, place: Place, value: Value, dtype: str) -> Value:
    cast = editor.convert(place, value, dtype)
    editor.mark(cast.producer, Mark.EDGE)
    return cast


def round_afterwards(editor: Builder, node: Node, dtype: str = "bf16") -> Value:
    """Give a contraction an f32 result. Returns the narrow cast of it that its readers now get."""
    editor.set_dtype(node.output, "f32")
    return editor.interpose(node.output, lambda place: editor.convert(place, node.output, dtype))


def widen_rounded(editor: Builder, place: Place, operand: Value) -> Value:
    """Where XLA fuses a cast into the matmul, it drops f32 → bf16 → f32. Whether it does depends on
    what else reads the value, so the rounding is stated again in a form that it keeps."""
    wide, source = editor.convert(place, operand, "f32"), origin(operand).producer
    if source.role is not Role.CAST or source.inputs[0].dtype != "f32" or is_edge(source):
        return wide
    # With all of f32's exponent bits, float16's subnormals are not flushed.
    bits = {"exponent_bits": 8, "mantissa_bits": FORMATS[operand.dtype].mantissa_bits}
    integer = ir.IntegerType.get_signless(32)
    attributes = {name: ir.IntegerAttr.get(integer, count) for name, count in bits.items()}
    return editor.create(place, "reduce_precision", [wide], [wide.handle.type], attributes).output


def retype(
    editor: Program, nodes: Collection[Node], old: str, new: str, enter: Cast, leave: Cast
) -> dict[Value, Value]:
    """Make `nodes` compute in `new` where they computed in `old`. A contraction keeps its inputs.

    Returns, for each value that is read outside, the `old` value that its readers now get.
    """
    nodes = _without_casts_on_the_host(editor, nodes)
    if inside := [inner for n in nodes if is_ranking(n) for inner in _comparator(n, True)]:
        nodes = dict.fromkeys([*nodes, *inside])
    ordered = sorted(nodes, key=lambda node: node.order)
    entering: dict[tuple[Value, Block], list[Node]] = {}
    for node in ordered:
        if node.role is not Role.CONTRACTION:
            for index, value in enumerate(node.inputs):
                if value.dtype == old and value.producer not in nodes:
                    entering.setdefault((value, node.wire(index)[0].block), []).append(node)
    exits = {}
    for node in ordered:
        for block in () if is_ranking(node) else node.regions:
            for inner in {*block.arguments, *block.terminator.inputs}:
                if inner.dtype == old:
                    editor.set_dtype(inner, new)
        for value in node.outputs:
            if value.dtype == old:
                outside = [u for u in value.users if u not in nodes or u.role is Role.CONTRACTION]
                editor.set_dtype(value, new)
                if outside:
                    exits[value] = leave(Place.after(value), value)
                    editor.replace(value, exits[value], outside)
    for (value, block), users in entering.items():
        is_local = block is value.block
        place = Place.after(value) if is_local else Place.start_of(block, users[0].op.location)
        cast = enter(place, value)
        for user in users:
            for index, current in enumerate(user.inputs):
                if current is value and user.wire(index)[0].block is block:
                    editor.set_input(user, index, cast)
    for node in ordered:
        if node.role is Role.CAST and node.inputs[0].dtype == node.output.dtype:
            editor.replace_op(node, node.inputs[0])
    return exits


def _without_casts_on_the_host(program: Program, nodes: Collection[Node]) -> Collection[Node]:
    """A stay in host memory changes its type as a whole, or not at all."""
    on_host = program.analysis(host_values)
    if not on_host:
        return nodes

    def sharing(node: Node) -> list[Node]:
        held = on_host.intersection(node.inputs + node.outputs)
        return [other for value in held for other in (value.producer, *value.users)]

    outside = [n for value in on_host for n in (value.producer, *value.users) if n not in nodes]
    return set(nodes).difference(walk(outside, sharing))


def widen(editor: Program, nodes: Collection[Node], dtype: str) -> dict[Value, Value]:
    """Make `nodes` compute in f32 where they computed in `dtype`, between marked casts."""
    return retype(
        editor,
        nodes,
        dtype,
        "f32",
        enter=lambda place, value: marked_cast(editor, place, value, "f32"),
        leave=lambda place, value: marked_cast(editor, place, value, dtype),
    )


def read_wide_operands(program: Program, product: Node, needs_precision: bool) -> None:
    """Make a contraction read the f32 values that a region has just rounded for it."""
    rounded = product.inputs[:2]
    for index, value in enumerate(rounded):
        is_exit = is_edge(value.producer) and value.producer.inputs[0].dtype == "f32"
        wide = value.producer.inputs[0] if is_exit else value
        if wide.dtype != "f32":
            wide = marked_cast(program, Place.before(product), wide, "f32")
        program.set_input(product, index, wide)
    if (dtype := product.output.dtype) != "f32":
        program.mark(round_afterwards(program, product, dtype).producer, Mark.EDGE)
    if needs_precision:
        program.set_attribute(product, "precision_config", highest_precision(product))
    program.erase_unused(rounded)


def trim_movement(nodes: set[Node], keep: Callable[[Node], bool] = lambda node: False) -> None:
    """Drop the data movement at the edges of a region: it gains nothing from more bits."""

    def moves(node: Node) -> bool:
        return (node.role in MOVEMENT or node.role is Role.SELECT) and not keep(node)

    def reachable(neighbours: Callable[[Node], list[Node]]) -> set[Node]:
        computing = (node for node in nodes if not moves(node))
        return set(walk(computing, lambda node: nodes.intersection(neighbours(node))))

    def producers(node: Node) -> list[Node]:
        return [] if node.role is Role.CONTRACTION else [value.producer for value in node.data]

    def consumers(node: Node) -> list[Node]:
        return [] if node.role is Role.COMPARE else readers(node)

    nodes &= reachable(consumers) & reachable(producers)
