// RUN: bf16-opt %s --bf16-pipeline='matmul=all' --split-input-file --report=json | FileCheck %s

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "factorized"
func.func @a_gram_matrix(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.cholesky %0, lower = true : !m
  return %1 : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "times-inverse"
// CHECK: "code": "solved"
func.func @a_factor_and_what_it_multiplies(%x: !m, %w: !m, %c: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.cholesky %c, lower = true : !m
  %2 = stablehlo.dot_general %1, %0, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %2 : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "narrowed"
func.func @behind_a_function(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.tanh %0 : !m
  %2 = stablehlo.cholesky %1, lower = true : !m
  return %2 : !m
}
