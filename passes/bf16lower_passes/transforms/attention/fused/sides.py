"""Compute the arrays from which a kernel's mask or bias is made, by the program's own ops."""

from typing import Any

from bf16lower_passes.analysis.program import Program
from bf16lower_passes.ir.nodes import Place, Value
from bf16lower_passes.rewrites.tiling.loop import Grid
from bf16lower_passes.rewrites.tiling.recipe import Part, Window, emit
from bf16lower_passes.rewrites.tiling.steps import apply
from bf16lower_passes.transforms.attention.fused.evaluation import needed_for
from bf16lower_passes.transforms.attention.fused.logits import varying_axes
from bf16lower_passes.transforms.attention.fused.matching import Match
from bf16lower_passes.transforms.attention.fused.operands import labels


class Sides:
    """Each has the axes of the scores, and a size of 1 along those on which it does not vary.

    Attributes:
        names: as a kernel's `Call` has them.
        types: the shape and the dtype of each.
    """

    def __init__(self, match: Match, grid: Grid) -> None:
        logits, self._grid = match.logits, grid
        self._logits, self._varying = logits, varying_axes(logits.recipe, logits.scores)
        self._parts = [part for _, part in match.masking.sides]
        self.names: tuple[Any, ...] = tuple(name for name, _ in match.masking.sides)
        self.types = [(self._shape(self._varying[p]), p.value.dtype) for p in self._parts]
        if match.masking.form in ("mask", "bias"):
            axes = {grid.queries, grid.keys}.union(*map(labels, match.bias_gradients))
            shape = self._shape(self._varying[logits.part] | axes)
            self.names, self.types = ("offsets",), [(shape, logits.part.value.dtype)]
            if logits.gates:
                self.names, self.types = ("offsets", "gate"), [*self.types, (shape, "i1")]

    def build(self, program: Program, place: Place) -> list[Value]:
        def computed(part: Part, shape: tuple[int, ...]) -> Value:
            even = labels(part) - self._varying[part]
            window, scores = Window({}, dict.fromkeys(even, 1)), self._logits.scores

            def read(leaf: Part) -> Value:
                if leaf != scores:
                    return leaf.value
                zero = program.zeros(place, (), leaf.value.dtype)
                return program.broadcast(place, zero, window.shape(leaf))

            recipe = needed_for(self._logits.recipe, [part], {})
            value = emit(program, place, recipe, window, read)[part]
            long = [at for at, size in enumerate(value.shape) if size > 1]
            short = program.reshape(place, value, [value.shape[at] for at in long])
            axes = [part.axes[at] or 0 for at in long]
            turned = program.transpose(place, short, sorted(range(len(axes)), key=axes.__getitem__))
            return program.broadcast(place, turned, shape, sorted(axes))

        if "offsets" not in self.names:
            return [
                computed(p, shape) for p, (shape, _) in zip(self._parts, self.types, strict=True)
            ]
        shape, gates = self.types[0][0], list[Value]()
        for part, opens in self._logits.gates:
            gate = computed(part, shape)
            gate = gate if opens else apply(program, place, "not", gate)
            gates = [apply(program, place, "and", gates[0], gate) if gates else gate]
        return [computed(self._logits.part, shape), *gates]

    def _shape(self, varying: frozenset[int]) -> tuple[int, ...]:
        return tuple(size if axis in varying else 1 for axis, size in enumerate(self._grid.shape))
