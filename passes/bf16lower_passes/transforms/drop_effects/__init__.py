"""Remove prints and other calls that give nothing back, so that a program can be run again."""

from dataclasses import dataclass

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.decisions import Reason
from bf16lower_passes.declarations import Pass
from bf16lower_passes.ir.nodes import Node
from bf16lower_passes.ir.op_table import Role

UNREPEATABLE = Reason("side-effect", "it has a side effect that its results depend on")
_HOST_TRANSFERS = frozenset({"send", "recv", "infeed", "outfeed"})


@dataclass(frozen=True)
class DropEffects(Pass):
    """An effect that cannot be removed stays, and gets a decision."""

    stem = "drop_effects"


def run(program: Program, options: DropEffects) -> None:
    for node in list(filter(_has_effect, program.in_order())):
        tokens = [value for value in node.inputs if not value.dtype]
        gives_only_tokens = not any(value.dtype for value in node.outputs)
        if node.name == "custom_call" and gives_only_tokens and len(node.outputs) <= len(tokens):
            for result, token in zip(node.outputs, tokens, strict=False):
                program.replace(result, token)
            program.erase(node)
        else:
            program.record("kept", node, UNREPEATABLE)


def _has_effect(node: Node) -> bool:
    if node.name != "custom_call" or node.role is not Role.OTHER:
        return node.name in _HOST_TRANSFERS
    flag = node.attribute("has_side_effect")
    return flag is not None and bool(flag.value)
