// RUN: bf16-opt %s --bf16-pipeline='matmul=all' --split-input-file --report=json | FileCheck %s

!m = tensor<64x64xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "grid"
func.func @fractions(%x: !m) -> !m {
  %i = stablehlo.iota dim = 0 : !m
  %c = stablehlo.constant dense<63.0> : !m
  %g = stablehlo.divide %i, %c : !m
  %0 = stablehlo.dot_general %x, %g, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %0 : !m
}

// -----

!m = tensor<64x64xf32>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code": "grid"
// CHECK: "code": "narrowed"
// CHECK-NOT: "code": "grid"
func.func @fractions_that_fit(%x: !m) -> !m {
  %i = stablehlo.iota dim = 0 : !m
  %c = stablehlo.constant dense<64.0> : !m
  %g = stablehlo.divide %i, %c : !m
  %0 = stablehlo.dot_general %x, %g, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %0 : !m
}
