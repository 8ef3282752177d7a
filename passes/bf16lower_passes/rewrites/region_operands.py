"""Make a small value visible inside nested regions, some of which see nothing outside them."""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Block, Node, Value
from bf16lower_passes.ir.op_table import ISOLATED
from bf16lower_passes.ir.shardings import Dims, Mesh, per_value


class RegionOperands:
    """Passes values into isolated regions, each value once."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._passed: dict[tuple[Node, Value], Value] = {}

    def within(self, block: Block, value: Value) -> Value:
        """`value`, which is defined outside `block` and is replicated, as `block` sees it."""
        blocks = block.enclosing()
        for inner in reversed(blocks[: blocks.index(value.block)]):
            owner = inner.owner
            if owner is not None and owner.name in ISOLATED:
                if (owner, value) not in self._passed:
                    dims = ((),) * len(value.shape)
                    passed = pass_sharded(self._program, owner, value, value.handle.type, dims)
                    self._passed[owner, value] = passed
                value = self._passed[owner, value]
        return value


def pass_sharded(
    program: Program, node: Node, value: Value, inner_type: ir.Type, dims: Dims
) -> Value:
    """Give an op with an isolated region one more operand, split as `dims` says."""
    if node.attribute("in_shardings") is not None:
        given = per_value(node.attribute("in_shardings"))
        example = (given or per_value(node.attribute("out_shardings")))[0]
        mesh = Mesh.of(sdy.TensorShardingAttr(example).mesh_or_ref, program.module)
        shardings = sdy.TensorShardingPerValueAttr.get([*given, mesh.sharding(dims)])
        program.set_attribute(node, "in_shardings", shardings)
    return program.pass_into(node, value, inner_type)
