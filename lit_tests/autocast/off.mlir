// RUN: bf16-opt %s --bf16-autocast='matmul=off' --report=json | FileCheck %s

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "matmul-off"
func.func @no_matmul_is_narrowed(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %0 : !m
}
