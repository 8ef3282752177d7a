// RUN: bf16-opt %s --bf16-stochastic-round | FileCheck %s

!v = tensor<64xbf16>

// CHECK-LABEL: @arrays_of_one_shape_share_the_rounding_code
// CHECK: call @bf16lower_rounded_bits(
// CHECK: call @bf16lower_rounded_bits(
// CHECK: func.func private @bf16lower_rounded_bits(
// CHECK-NOT: func.func
func.func @arrays_of_one_shape_share_the_rounding_code(%w: !v, %v: !v) -> (!v, !v) {
  %decay = stablehlo.constant dense<0.875> : !v
  %0 = stablehlo.multiply %w, %decay : !v
  %1 = stablehlo.multiply %v, %decay : !v
  return %0, %1 : !v, !v
}
