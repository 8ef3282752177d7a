"""Which values are in host memory, where XLA would run any op on them as slow host compute."""

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import METADATA, Node, Value
from bf16lower_passes.ir.op_table import MOVEMENT, Role
from bf16lower_passes.ir.walks import downstream


def host_values(program: Program) -> set[Value]:
    sources = [n.output for n in program.with_role(Role.LAYOUT) if "host" in _placement(n)]
    for entry in program.entries:
        for index, argument in enumerate(entry.body.arguments):
            if "host" in str(entry.attribute("arg_attrs", index, "mhlo.memory_kind")):
                sources.append(argument)
    return downstream(sources, lambda node, _: node.role in MOVEMENT and not _placement(node))


def _placement(node: Node) -> str:
    """The kind of memory that `node` moves its operand to, if that is what it does."""
    metadata = node.attribute(METADATA) if node.name == "custom_call" else None
    if metadata is None or "_xla_buffer_placement" not in metadata:
        return ""
    return str(metadata["_xla_buffer_placement"].value)
