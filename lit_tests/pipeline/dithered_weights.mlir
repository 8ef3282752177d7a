// RUN: bf16-opt %s --bf16-pipeline='matmul=all' --split-input-file | FileCheck %s
// RUN: bf16-opt %s --bf16-pipeline='matmul=all rounding=nearest' --split-input-file \
// RUN:   | FileCheck %s --check-prefix=NEAREST

// NEAREST-NOT: dither

!m = tensor<32x32xf32>

// CHECK-LABEL: @weights_that_are_updated
// CHECK: %[[CUT:.*]] = call @bf16lower_dither{{.*}}(%arg0)
// CHECK: stablehlo.convert %[[CUT]]
// CHECK-NOT: call @bf16lower_dither
// CHECK: stablehlo.subtract %arg0
func.func @weights_that_are_updated(%w: !m, %x: !m) -> !m {
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %dy = stablehlo.tanh %y : !m
  %g = stablehlo.dot_general %x, %dy, contracting_dims = [0] x [0] : (!m, !m) -> !m
  %rate = stablehlo.constant dense<1.0e-3> : !m
  %step = stablehlo.multiply %rate, %g : !m
  %new = stablehlo.subtract %w, %step : !m
  return %new : !m
}

// -----

!m = tensor<32x32xf32>

// CHECK-LABEL: @weights_that_are_only_read
// CHECK-NOT: dither
func.func @weights_that_are_only_read(%w: !m, %x: !m) -> !m {
  %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %dy = stablehlo.tanh %y : !m
  %g = stablehlo.dot_general %x, %dy, contracting_dims = [0] x [0] : (!m, !m) -> !m
  return %g : !m
}
