// RUN: bf16-opt %s --bf16-autocast='matmul=all target=gpu keep=head*' | FileCheck %s
// RUN: bf16-opt %s --bf16-autocast='matmul=all target=gpu keep=head*' | not grep bf16

!m = tensor<512x512xf32>

// CHECK-LABEL: @precision_that_was_asked_for
// CHECK: precision = [HIGH, HIGH]
func.func @precision_that_was_asked_for(%x: !m) -> !m {
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0], precision = [HIGH, HIGH] : (!m, !m) -> !m
  return %0 : !m
}

// CHECK-LABEL: @a_kept_scope
// CHECK: precision = [HIGHEST, HIGHEST]
func.func @a_kept_scope(%x: !m) -> !m {
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : (!m, !m) -> !m loc("jit(f)/head_1/dot_general")
  return %0 : !m
}

// CHECK-LABEL: @positions_as_an_operand
// CHECK: precision = [HIGHEST, HIGHEST]
func.func @positions_as_an_operand(%x: !m) -> !m {
  %positions = stablehlo.iota dim = 0 : !m
  %0 = stablehlo.dot_general %x, %positions, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %0 : !m
}

// CHECK-LABEL: @a_result_that_becomes_an_index
// CHECK: precision = [HIGHEST, HIGHEST]
func.func @a_result_that_becomes_an_index(%x: !m) -> tensor<512x512xi32> {
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.convert %0 : (!m) -> tensor<512x512xi32>
  return %1 : tensor<512x512xi32>
}

// CHECK-LABEL: @a_result_that_is_factorized
// CHECK: precision = [HIGHEST, HIGHEST]
func.func @a_result_that_is_factorized(%x: !m) -> !m {
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0] : (!m, !m) -> !m
  %1 = stablehlo.cholesky %0, lower = true : !m
  return %1 : !m
}

// CHECK-LABEL: @an_outer_product_is_left_as_written
// CHECK-NOT: HIGHEST
func.func @an_outer_product_is_left_as_written(%x: tensor<512x1xf32>) -> !m {
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [1] : (tensor<512x1xf32>, tensor<512x1xf32>) -> !m
  return %0 : !m
}
