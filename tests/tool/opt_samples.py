"""Small programs for the tests of bf16-opt."""

import functools

from opt_runner import opt

FORCED = "--bf16-pipeline=matmul=all"

MATMUL = """\
module @layer {
  func.func public @main(%x: tensor<8x64xf32>, %w: tensor<64x16xf32>) -> tensor<8x16xf32> {
    %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
        : (tensor<8x64xf32>, tensor<64x16xf32>) -> tensor<8x16xf32>
    %1 = stablehlo.tanh %0 : tensor<8x16xf32>
    return %1 : tensor<8x16xf32>
  }
}
"""

# w - 0.001 g, with w donated.
SGD_HLO = """\
HloModule sgd, input_output_alias={ {1}: (0, {}, may-alias) }

ENTRY update {
  w = f32[64,16]{1,0} parameter(0)
  g = f32[64,16]{1,0} parameter(1)
  rate = f32[] constant(0.001)
  rates = f32[64,16]{1,0} broadcast(rate), dimensions={}
  step = f32[64,16]{1,0} multiply(g, rates)
  new = f32[64,16]{1,0} subtract(w, step)
  ROOT results = (f32[64,16]{1,0}, f32[64,16]{1,0}) tuple(step, new)
}
"""

ELIDED_HLO = """\
HloModule elided

ENTRY main {
  x = f32[8,64]{1,0} parameter(0)
  w = f32[64,16]{1,0} constant({...})
  ROOT y = f32[8,16]{1,0} dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
"""


@functools.cache
def matmul_as(kind):
    return opt(f"--emit={kind}", stdin=MATMUL).data
