"""How long a native kernel takes, in multiply-adds of the CPU's best f32 matmul.

`benchmarks.speed.native_kernels` times the matmuls that this chooses, and those that it leaves.
"""

import itertools
import math
from dataclasses import dataclass

from bf16lower_kernels.convolution.geometry import Geometry
from bf16lower_kernels.native.instructions import InstructionSet

_CALL = 2**18
_XLA_PACKING, _TRANSPOSE = 1.5, 8  # What XLA's own take, for each element and lane.
_MOST_REGIONS = 512  # Of a result, each with its own taps.
_MOST_PADDING = 4  # Of images, as a multiple of their own size.


@dataclass(frozen=True)
class Costs:
    """`speed` is that of `Cpu.speed`."""

    instructions: InstructionSet
    speed: float

    def matmul(self, batch: int, m: int, k: int, n: int) -> float:
        return batch * (self._product(m, k, n) + self._packing(k * (m + n))) + _CALL

    def matmul_gains(self, batch: int, m: int, k: int, n: int, is_turned: bool) -> bool:
        """Against XLA's in f32. That packs its operands too, and first transposes a left one that
        `is_turned`, as in a weight's gradient."""
        moved = _XLA_PACKING * (m + n) + _TRANSPOSE * min(m, n) * is_turned
        return self.matmul(batch, m, k, n) < batch * k * (m * n + self.instructions.lanes * moved)

    def convolution(self, geometry: Geometry) -> float | None:
        """None if it does not fit."""
        by_span = [span.stretches() for span in geometry.spans if span.taps <= _MOST_REGIONS]
        is_simple = (
            len(by_span) == len(geometry.spans) and math.prod(map(len, by_span)) <= _MOST_REGIONS
        )
        if geometry.groups > 1 or not is_simple:
            return None
        work = 0.0
        for region in itertools.product(*by_span):
            rows = geometry.batch * math.prod(stretch.count for stretch in region)
            taps = math.prod(len(stretch.met) for stretch in region)
            work += taps * self._product(rows, geometry.inputs, geometry.outputs)
        pixels = geometry.batch * math.prod(span.size for span in geometry.spans)
        is_packed = self.instructions.is_int16 or geometry.inputs % 2
        packed = geometry.inputs * (geometry.taps * geometry.outputs + pixels * is_packed)
        return work + self._packing(packed) + _CALL

    def weight_gradient(self, geometry: Geometry) -> float | None:
        """Of a geometry with no gaps."""
        rows, pairs = geometry.batch * geometry.positions, -(-geometry.inputs // 2)
        work = pairs * self._product(rows, 2 * geometry.taps, geometry.outputs)
        cotangents = geometry.taps * geometry.inputs * geometry.outputs
        pixels = math.prod(span.size for span in geometry.spans)
        padded = math.prod(span.size + sum(span.margins) for span in geometry.spans)
        if geometry.groups > 1 or padded > _MOST_PADDING * pixels + 64:
            return None
        return work + self._packing(cotangents + geometry.batch * geometry.inputs * padded) + _CALL

    def _product(self, m: int, k: int, n: int) -> float:
        """Tiles are whole, and each block of a sum takes as long as a few more elements would."""
        isa = self.instructions
        rows, columns = -(-m // isa.strip) * isa.strip, -(-n // isa.panel) * isa.panel
        depth = k + k % 2 + -(-k // 256) * (10 if isa.is_int16 else 3)
        return rows * depth * columns / self.speed * (1.1 if isa.is_int16 else 1)

    def _packing(self, elements: int) -> float:
        return elements * self.instructions.lanes * (3 if self.instructions.is_int16 else 1.25)
