"""Make a small value that is the same on every device visible inside nested regions."""

import re

from jaxlib.mlir import ir

from bf16lower_passes.nodes import Block, Node, Value
from bf16lower_passes.op_table import ISOLATED
from bf16lower_passes.program import Program

_MESH = re.compile(r"#sdy\.sharding<(@[^,]+|mesh<.*?>), \[")


class Reach:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._passed: dict[tuple[Node, Value], Value] = {}

    def within(self, block: Block, value: Value) -> Value:
        """`value`, which is defined before and round `block`, as `block` sees it."""
        blocks = block.enclosing()
        for inner in reversed(blocks[: blocks.index(value.block)]):
            owner = inner.owner
            if owner is not None and owner.name in ISOLATED:
                if (owner, value) not in self._passed:
                    dimensions = ", ".join("{}" for _ in value.shape)
                    passed = pass_sharded(self._program, owner, value, value.handle.type, dimensions)
                    self._passed[owner, value] = passed
                value = self._passed[owner, value]
        return value


def shardings_of(node: Node, name: str) -> list[ir.Attribute]:
    from jaxlib.mlir.dialects import sdy

    attribute = node.attribute(name)
    return [] if attribute is None else list(sdy.TensorShardingPerValueAttr(attribute).shardings)


def mesh_text(node: Node) -> str | None:
    """The mesh of a manual computation, as its shardings spell it."""
    shardings = shardings_of(node, "in_shardings") + shardings_of(node, "out_shardings")
    found = _MESH.match(str(shardings[0])) if shardings else None
    return found[1] if found else None


def pass_sharded(
    program: Program, node: Node, value: Value, inner_type: ir.Type, dimensions: str
) -> Value:
    """Give an op with an isolated region one more operand, sharded as `dimensions` says."""
    from jaxlib.mlir.dialects import sdy

    mesh = mesh_text(node)
    if mesh is not None and node.attribute("in_shardings") is not None:
        added = ir.Attribute.parse(f"#sdy.sharding<{mesh}, [{dimensions}]>")
        shardings = sdy.TensorShardingPerValueAttr.get([*shardings_of(node, "in_shardings"), added])
        program.set_attribute(node, "in_shardings", shardings)
    return program.pass_into(node, value, inner_type)
