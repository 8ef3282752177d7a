// RUN: bf16-opt %s --bf16-autocast='matmul=all target=tpu' --split-input-file --report=json | FileCheck %s

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code": "stored-result"
func.func @inference(%x: !m, %w: !m, %v: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.tanh %0 : !m
  %2 = stablehlo.dot_general %1, %v, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %2 : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code": "stored-result"
func.func @an_unrelated_product_makes_no_gradient(%x: !m, %w: !m, %v: !m) -> (!m, !m) {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.tanh %0 : !m
  %2 = stablehlo.dot_general %1, %v, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %3 = stablehlo.dot_general %x, %v, contracting_dims = [1] x [1] : (!m, !m) -> !m
  return %2, %3 : !m, !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code": "stored-result"
func.func @a_result_that_is_returned(%x: !m, %w: !m) -> (!m, !m) {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.tanh %0 : !m
  %grad = stablehlo.dot_general %x, %1, contracting_dims = [0] x [0] : (!m, !m) -> !m
  return %1, %grad : !m, !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "precision"
// CHECK-NOT: "code": "stored-result"
func.func @a_result_for_an_exact_matmul(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.tanh %0 : !m
  %grad = stablehlo.dot_general %x, %1, contracting_dims = [0] x [0], precision = [HIGHEST, HIGHEST] : (!m, !m) -> !m
  return %grad : !m
}
