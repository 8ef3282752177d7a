"""Which ops belong to a gradient, from dataflow alone: a module need not have JAX's op names.

The transpose of `y = x @ w` reads a cotangent, which is as large as `y` and depends on it, and
contracts that with `x` or `w` along other axes than `y` did.
"""

from collections import defaultdict

from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir import contraction, locations
from bf16lower_passes.ir.nodes import Node, Value
from bf16lower_passes.ir.op_table import VIEWS, Role
from bf16lower_passes.ir.walks import (
    downstream,
    is_light,
    origin,
    results_of,
    spread_bits,
    walk,
)


class Gradients:
    """The backward contractions of a program, and the ops that they are computed from.

    Attributes:
        cotangents: the operands by which backward contractions read a cotangent.
    """

    def __init__(self, program: Program) -> None:
        contractions = program.with_role(Role.CONTRACTION)
        transposed = {origin(value, VIEWS) for value in _cotangents(program, contractions)}
        # The weights' and the inputs' gradients share a cotangent, so either vouches for both.
        reads = [
            (node, value)
            for node in contractions
            for value in node.inputs[:2]
            if origin(value, VIEWS) in transposed
        ]
        self.cotangents = [value for _, value in reads]
        backward = [node for node, _ in reads]
        self._ops = set(walk(backward, lambda node: [value.producer for value in node.inputs]))
        self._ops.update(value.producer for value in downstream(results_of(backward), is_light))

    def includes(self, node: Node) -> bool:
        """Whether `node` is a backward contraction, leads to one, or passes its result on."""
        return node in self._ops


def backward_results(program: Program) -> list[Value]:
    """The results of the ops that are known to compute gradients, by their names or by dataflow.

    A gradient with no contraction in it shows only in JAX's names.
    """
    cotangents = program.analysis(Gradients).cotangents
    products = [u for value in cotangents for u in value.users if u.role is Role.CONTRACTION]
    return results_of(products) + named_backward_results(program)


def named_backward_results(program: Program) -> list[Value]:
    """The results that JAX names as backward. By dataflow, `a @ p @ a.T` is a gradient too."""
    computing = program.with_role(Role.ARITHMETIC, Role.CONTRACTION, Role.SUM, Role.SCATTER_ADD)
    return results_of(n for n in computing if locations.is_backward(n.op.location))


def takes_gradient(program: Program) -> bool:
    """By JAX's names where the ops have them, since dataflow takes `a @ p @ a.T` for a gradient."""
    is_named = any(locations.name_of(n.op.location) for n in program.with_role(Role.CONTRACTION))
    return bool((named_backward_results if is_named else backward_results)(program))


def _cotangents(program: Program, contractions: list[Node]) -> list[Value]:
    bits = {node: 1 << number for number, node in enumerate(contractions)}
    # For an array and the size of a product: the contractions that read it, by how they do.
    readers: dict[tuple[Value, int], dict[object, int]] = defaultdict(lambda: defaultdict(int))
    sides = [
        (saved_array(node.inputs[side]), _contracted_axes(node, side), node.inputs[1 - side], node)
        for node in contractions
        for side in (0, 1)
    ]
    for array, axes, _, node in sides:
        readers[array, node.output.size][axes] |= bits[node]
    candidates = [
        (other, forward & ~bits[node])  # `p @ p` in a loop is not its own transpose.
        for array, axes, other, node in sides
        for its_axes, forward in readers.get((array, other.size), {}).items()
        if its_axes != axes
    ]
    seeds = {node.output: bit for node, bit in bits.items() if candidates}
    behind = spread_bits(program.in_order(), seeds)
    return [other for other, forward in candidates if behind.get(other, 0) & forward]


def _contracted_axes(node: Node, side: int) -> object:
    if contraction.is_convolution(node):
        numbers = stablehlo.ConvDimensionNumbers(node.attribute("dimension_numbers"))
        return (numbers.input_feature_dimension, numbers.kernel_input_feature_dimension)[side]
    if node.name in ("dot", "dot_general"):
        return tuple(contraction.dot_axes(node).contracted[side])
    return side


def saved_array(operand: Value) -> Value:
    """The array that an operand is a view of, even if a loop stacked it or slices it."""

    def source(value: Value) -> list[Value]:
        node = value.producer
        if node.name == "dynamic_slice" and node.inputs[0].producer.role is Role.LINK:
            return [origin(node.inputs[0], VIEWS)]
        if node.is_carry and value is node.outputs[2]:
            writer = node.inputs[1].producer
            if writer.name == "dynamic_update_slice":
                return [origin(writer.inputs[1], VIEWS)]
        return []

    return walk([origin(operand, VIEWS)], source)[-1]
