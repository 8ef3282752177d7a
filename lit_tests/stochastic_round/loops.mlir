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

// -----

!m = tensor<16x16xbf16>

// CHECK-LABEL: @a_stream_through_layers_is_carried_in_f32
// CHECK: stablehlo.while({{.*}}) : tensor<16x16xf32>
// CHECK-NOT: ui32
func.func @a_stream_through_layers_is_carried_in_f32(%start: !m, %w: !m, %go: tensor<i1>) -> tensor<16x16xf32> {
  %0 = stablehlo.while(%x = %start) : !m
  cond {
    stablehlo.return %go : tensor<i1>
  } do {
    %rate = stablehlo.constant dense<1.0e-1> : !m
    %y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
    %step = stablehlo.multiply %rate, %y : !m
    %new = stablehlo.add %x, %step : !m
    stablehlo.return %new : !m
  }
  %1 = stablehlo.convert %0 : (!m) -> tensor<16x16xf32>
  return %1 : tensor<16x16xf32>
}
