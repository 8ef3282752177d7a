"""What "matmul#3:mean" in `keep` asks for: the product of the operands' means stays in f32."""

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.marks import Mark
from bf16lower_passes.ir.nodes import Node, Place
from bf16lower_passes.ir.op_table import Role
from bf16lower_passes.policy import MEAN_SUFFIX
from bf16lower_passes.rewrites.kernel_calls import call_kernel


def is_to_be_centred(program: Program, node: Node, keep: tuple[str, ...]) -> bool:
    entry = program.ids.get(node, "") + MEAN_SUFFIX
    is_plain = all(v.dtype == "f32" and v.is_static for v in (*node.inputs, node.output))
    if entry not in keep or node.name != "dot_general" or not is_plain:
        return False
    program.matched_patterns.add(entry)
    return True


def centre_operands(program: Program, node: Node) -> None:
    from bf16lower_kernels import centring

    axes, users = contraction.dot_axes(node), list(node.output.users)
    static = {"contracted": axes.contracted, "batch": axes.batch}
    static = {name: tuple(map(tuple, sides)) for name, sides in static.items()}  # type: ignore[misc]
    *operands, row, column = call_kernel(
        program, Place.before(node), centring.centre, node.inputs, **static
    )
    for part in (row, column):
        if part.producer.role is Role.CONTRACTION:
            program.mark(part.producer, Mark.SHORT)
    for index, operand in enumerate(operands):
        program.set_input(node, index, operand)
    inputs = [node.output, row, column]
    (whole,) = call_kernel(program, Place.after(node.output), centring.restore, inputs)
    program.replace(node.output, whole, users)
