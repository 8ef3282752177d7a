"""Build loops and branches."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.builder import BuildBody
from bf16lower_passes.ir.nodes import Mark, Node, Place, Value, tensor
from bf16lower_passes.ir.walks import walk


def counted_loop(
    program: Program, place: Place, trips: int, initial: Sequence[Value]
) -> tuple[Place, Value, list[Node]]:
    """Build an empty `while`; return its insertion point, induction variable and carries."""
    operands = [program.integer(place, 0), *initial]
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


def switch(
    program: Program,
    place: Place,
    index: Value,
    count: int,
    results: Sequence[tuple[tuple[int, ...], str]],
    build: Callable[[Place, int], list[Value]],
) -> list[Value]:
    """A `case` with `count` branches, each of which `build` fills."""

    def branch(number: int) -> BuildBody:
        return lambda inside, _: build(inside, number)

    types = [tensor(shape, dtype) for shape, dtype in results]
    bodies = [((), branch(number)) for number in range(count)]
    return program.create_with_bodies(place, "case", [index], types, {}, bodies)


def all_hold(program: Program, place: Place, tests: Sequence[Value]) -> Value:
    """Whether all the `tests` of what a rewrite has assumed hold. No result hangs on them."""
    for flag in walk(tests, lambda v: [each for each in v.producer.inputs if each.dtype == "i1"]):
        if flag.producer.name == "compare":
            program.mark(flag.producer, Mark.SHORTCUT)
    holds = program.splat(place, (), "i1", 1)
    for test in tests:
        holds = program.apply(place, "and", holds, test)
    return holds
