"""Find the last matmuls with only a few outputs. Reading their input takes all their time, so f32
is free there; and their errors go straight into the result."""

from bf16lower_passes.analysis.gradients import backward_results
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import MOVEMENT, Role
from bf16lower_passes.ir.walks import origin, walk

MOST_OUTPUTS = 8
_HOLDS_WEIGHTS = (MOVEMENT - {Role.LINK, Role.ASSEMBLE}) | {Role.CAST}


def narrow_heads(program: Program) -> set[Node]:
    products = program.with_role(Role.CONTRACTION)
    if not (few := [node for node in products if _has_few_outputs(node)]):
        return set()
    backward = set(backward_results(program))
    forward = [node for node in products if node.output not in backward]
    read = set(walk((v for node in forward for v in node.inputs), lambda v: v.producer.inputs))
    return {node for node in few if node.output not in read and node.output not in backward}


def _has_few_outputs(node: Node) -> bool:
    """Unlike the few rows that multiply a model's weights when it generates."""
    size = contraction.extent(node)
    left, right = (
        origin(value, _HOLDS_WEIGHTS).producer.role in (Role.ARGUMENT, Role.CONSTANT)
        for value in node.inputs[:2]
    )
    return size.batch == 1 and left != right and (size.m if left else size.n) <= MOST_OUTPUTS
