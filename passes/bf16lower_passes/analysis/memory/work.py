"""What it costs to run an op again."""

import math

from bf16lower_passes.analysis.memory.steps import bodies_of, nested_in, results_of
from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir import contraction
from bf16lower_passes.ir.nodes import Block, Node
from bf16lower_passes.ir.op_table import BRANCHES, COLLECTIVES, MOVEMENT, Role

# An element that is computed outside a matmul, or sent, takes as long as this many FLOPs.
_COMPUTED, _SENT = 4, 2048


class Work:
    """The time of ops, in a matmul's FLOPs. An op with regions counts all that runs in them."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._known: dict[Node, tuple[float, float]] = {}
        self._runs: dict[Block, float] = {}

    def flops(self, node: Node) -> float:
        """The FLOPs of the matmuls and convolutions in `node`. Other ops count as none."""
        return self._both(node)[0]

    def time(self, node: Node) -> float:
        return sum(self._both(node))

    def runs(self, block: Block) -> float:
        """How often `block` runs in one call. Branches count as equally likely."""
        if block not in self._runs:
            owners = (each.owner for each in block.enclosing() if each.owner)
            self._runs[block] = math.prod(map(self._runs_in, owners))
        return self._runs[block]

    def _runs_in(self, owner: Node) -> float:
        if owner.name != "while":
            return 1 / len(owner.regions) if owner.name in BRANCHES else 1
        scalars, test = self._program.scalars, owner.regions[0].terminator.inputs[0].producer
        trips = scalars.trip_count(owner)
        # It may count up to a bound.
        if trips is None and test.name == "compare" and not test.data:
            return max(scalars.known.get(test.inputs[1], 1), 1)
        return max(trips or 1, 1)

    def _both(self, node: Node) -> tuple[float, float]:
        if node not in self._known:
            flops = rest = 0.0
            for each in nested_in(self._program, node) if bodies_of(node) else [node]:
                runs = self.runs(each.block) / self.runs(node.block)
                flops += runs * _flops(each)
                rest += runs * self._elements(each)
            self._known[node] = flops, rest
        return self._known[node]

    def _elements(self, node: Node) -> int:
        if node.role in MOVEMENT or node.links:
            return 0
        largest = max((v.size for v in (*node.inputs, *results_of(self._program, node))), default=0)
        return largest * (_SENT if node.role in COLLECTIVES else _COMPUTED)


def _flops(node: Node) -> int:
    if node.role is Role.CONTRACTION:
        return contraction.extent(node).flops
    if contraction.is_convolution_call(node):
        return 2 * node.output.size * node.inputs[1].size // max(node.output.shape[-1], 1)
    if node.role is Role.KERNEL and node.inputs:  # Taken for attention, over its longest axis.
        return 4 * node.inputs[0].size * max(node.inputs[0].shape, default=1)
    return 0
