"""Find the ops to tile together, so that a large value and its like never exist whole."""

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Block, Node, Value
from bf16lower_passes.ir.walks import walk
from bf16lower_passes.rewrites.tiling.splitting import splits


def large_region(large: Value) -> set[Node]:
    """The ops that write or read `large`, or anything about as large that is joined to them."""

    def sharing_a_large_value(node: Node) -> list[Node]:
        return [
            other
            for value in (*node.inputs, *node.outputs)
            if 2 * value.size >= large.size
            and value.producer.block is node.block
            and (value.producer.name == "scatter" or splits(value.producer))
            for other in (value.producer, *value.users)
        ]

    return set(walk([large.producer], sharing_a_large_value))


def with_ops_between(
    program: Program, block: Block, region: set[Node]
) -> tuple[list[Node], list[Node]]:
    """The region with every op on a path from it back into it, and the other ops before its end
    that depend on it."""
    ops = program.ops_of(block)
    ops = ops[: max(index for index, node in enumerate(ops) if node in region) + 1]
    reached, readers = set(region), {}
    for node in ops:
        if node in reached:
            readers[node] = set(program.ops_reading(node))
            reached |= readers[node]
    members = set(region)
    for node in reversed(readers):
        if not members.isdisjoint(readers[node]):
            members.add(node)
    return [node for node in readers if node in members], [n for n in readers if n not in members]
