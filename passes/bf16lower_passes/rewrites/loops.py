"""Build counted loops."""

from collections.abc import Sequence

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node, Place, Value


def counted_loop(
    program: Program, place: Place, trips: int, initial: Sequence[Value]
) -> tuple[Place, Value, list[Node]]:
    """Build an empty `while`; return its insertion point, induction variable and carries."""
    operands = [program.constant(place, np.int32(0)), *initial]
    types = [value.handle.type for value in operands]

    def number(value: int) -> ir.Value:
        return stablehlo.constant(ir.DenseElementsAttr.get(np.asarray(value, np.int32)))

    def condition(region: ir.Region) -> None:
        with ir.InsertionPoint(block := region.blocks.append(*types)):
            less = stablehlo.ComparisonDirectionAttr.get("LT")
            stablehlo.return_([stablehlo.compare(block.arguments[0], number(trips), less)])

    def body(region: ir.Region) -> None:
        with ir.InsertionPoint(block := region.blocks.append(*types)):
            counter, *carried = block.arguments
            stablehlo.return_([stablehlo.add(counter, number(1)), *carried])

    with place.location:
        node = program.create(place, "while", operands, types, regions=[condition, body])
    return Place.before(node.regions[1].terminator), node.links[0].outputs[1], node.links[1:]
