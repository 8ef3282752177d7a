// RUN: bf16-opt %s --bf16-stochastic-round='seed=1' | FileCheck %s

// CHECK-LABEL: @float8_state
// CHECK: stablehlo.subtract {{.*}} : tensor<64xf32>
// CHECK: %[[ROUNDED:.*]] = call @bf16lower_round_within_f32
// CHECK: stablehlo.convert %[[ROUNDED]] : (tensor<64xf32>) -> tensor<64xf8E4M3FN>
func.func @float8_state(%w: tensor<64xf8E4M3FN>) -> tensor<64xf8E4M3FN> {
  %step = stablehlo.constant dense<0.015625> : tensor<64xf8E4M3FN>
  %new = stablehlo.subtract %w, %step : tensor<64xf8E4M3FN>
  return %new : tensor<64xf8E4M3FN>
}

// CHECK-LABEL: @a_cut_ends_an_update
// CHECK-NOT: reduce_precision
// CHECK: call @bf16lower_round_within_f32
// CHECK-NOT: reduce_precision
func.func @a_cut_ends_an_update(%w: tensor<64xf32>) -> tensor<64xf32> {
  %step = stablehlo.constant dense<1.0e-4> : tensor<64xf32>
  %new = stablehlo.subtract %w, %step : tensor<64xf32>
  %cut = stablehlo.reduce_precision %new, format = e5m10 : tensor<64xf32>
  return %cut : tensor<64xf32>
}

// CHECK-LABEL: @a_cut_of_what_takes_no_step
// CHECK-NOT: call
// CHECK: stablehlo.reduce_precision
func.func @a_cut_of_what_takes_no_step(%x: tensor<64xf32>) -> tensor<64xf32> {
  %square = stablehlo.multiply %x, %x : tensor<64xf32>
  %cut = stablehlo.reduce_precision %square, format = e5m10 : tensor<64xf32>
  return %cut : tensor<64xf32>
}

// -----

// CHECK-LABEL: @a_cut_that_takes_nothing_hides_no_update
// CHECK: call @bf16lower_rounded_bits
func.func @a_cut_that_takes_nothing_hides_no_update(%w: tensor<64xbf16>, %g: tensor<64xbf16>) -> tensor<64xbf16> {
  %rate = stablehlo.constant dense<1.0e-3> : tensor<64xbf16>
  %step = stablehlo.multiply %rate, %g : tensor<64xbf16>
  %new = stablehlo.subtract %w, %step : tensor<64xbf16>
  %cut = stablehlo.reduce_precision %new, format = e8m23 : tensor<64xbf16>
  return %cut : tensor<64xbf16>
}
