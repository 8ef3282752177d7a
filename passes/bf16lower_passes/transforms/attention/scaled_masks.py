"""Keep a fully masked row of scores finite, where the scores are scaled after the mask.

In a small tile, XLA turns `masked * scale - largest` into a fused multiply-add. That leaves the
product's rounding error, which for a mask of -1e30 is enough to overflow the exponential.
"""

from jaxlib.mlir.dialects import stablehlo

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Node, Place, tensor
from bf16lower_passes.ir.op_table import VIEWS, Role
from bf16lower_passes.ir.walks import origin
from bf16lower_passes.rewrites.tiling.region import Region
from bf16lower_passes.rewrites.tiling.steps import apply


def subtract_largest_exactly(program: Program, region: Region) -> None:
    """Where a score equals what is subtracted from it, subtract that from itself."""
    for node in region.in_order(program):
        if _shifts_scaled_scores(region, node):
            place, (scores, largest), users = (
                Place.after(node.output),
                node.inputs,
                node.output.users[:],
            )
            equal = {"comparison_direction": stablehlo.ComparisonDirectionAttr.get("EQ")}
            flags = [tensor(scores.shape, "i1")]
            is_largest = program.create(place, "compare", node.inputs, flags, equal).output
            nothing = apply(program, place, "subtract", largest, largest)
            exact = apply(program, place, "select", is_largest, nothing, node.output)
            program.replace(node.output, exact, users)


def _shifts_scaled_scores(region: Region, node: Node) -> bool:
    if node.name != "subtract" or not node.output.is_float or not region.is_large(node.output):
        return False
    scores = node.inputs[0]
    if scores.producer.name != "multiply" or all(u.role is not Role.EXTREME for u in scores.users):
        return False
    factors = (origin(value, VIEWS).producer for value in scores.producer.inputs)
    return any(each in region.members and each.role is not Role.CONTRACTION for each in factors)
