// RUN: bf16-opt %s --bf16-stochastic-round --split-input-file | FileCheck %s

!v = tensor<64xbf16>

// CHECK-LABEL: @a_carry_that_is_made_inside
// CHECK: stablehlo.while
// CHECK: call @bf16lower_rounded_bits
func.func @a_carry_that_is_made_inside(%start: tensor<64xf32>, %go: tensor<i1>) -> tensor<64xf32> {
  %w = stablehlo.convert %start : (tensor<64xf32>) -> !v
  %0 = stablehlo.while(%x = %w) : !v
  cond {
    stablehlo.return %go : tensor<i1>
  } do {
    %rate = stablehlo.constant dense<1.0e-3> : !v
    %g = stablehlo.tanh %x : !v
    %step = stablehlo.multiply %rate, %g : !v
    %new = stablehlo.subtract %x, %step : !v
    stablehlo.return %new : !v
  }
  %1 = stablehlo.convert %0 : (!v) -> tensor<64xf32>
  return %1 : tensor<64xf32>
}

// -----

!v = tensor<64xbf16>

// CHECK-LABEL: @a_residual_stream_takes_no_steps
// CHECK-NOT: ui32
func.func @a_residual_stream_takes_no_steps(%start: tensor<64xf32>, %go: tensor<i1>) -> !v {
  %w = stablehlo.convert %start : (tensor<64xf32>) -> !v
  %0 = stablehlo.while(%x = %w) : !v
  cond {
    stablehlo.return %go : tensor<i1>
  } do {
    %g = stablehlo.tanh %x : !v
    %new = stablehlo.add %x, %g : !v
    stablehlo.return %new : !v
  }
  return %0 : !v
}
