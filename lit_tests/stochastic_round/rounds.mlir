// RUN: bf16-opt %s --bf16-stochastic-round | FileCheck %s
// RUN: bf16-opt %s --bf16-stochastic-round='seed=1' | not grep 'tensor<2xui32>) -> tensor<64xbf16>'
// RUN: bf16-opt %s --bf16-stochastic-round='rounding=nearest' | not grep ui32

!v = tensor<64xbf16>

// CHECK-LABEL: @a_small_step(
// CHECK-SAME: tensor<2xui32>) -> tensor<64xbf16>
// CHECK: stablehlo.subtract {{.*}} : tensor<64xf32>
// CHECK-NOT: (tensor<64xf32>) -> tensor<64xbf16>
// CHECK: %[[NEW:.*]] = stablehlo.bitcast_convert {{.*}}(tensor<64xui16>) -> tensor<64xbf16>
// CHECK-NEXT: return %[[NEW]]
func.func @a_small_step(%w: !v, %g: !v) -> !v {
  %rate = stablehlo.constant dense<0.001> : !v
  %0 = stablehlo.multiply %rate, %g : !v
  %1 = stablehlo.subtract %w, %0 : !v
  return %1 : !v
}

// CHECK-LABEL: @a_donated_argument(
// CHECK: (tensor<64xui16>) -> tensor<64xbf16>
func.func @a_donated_argument(%w: !v {tf.aliasing_output = 0 : i32}, %g: !v) -> !v {
  %0 = stablehlo.add %w, %g : !v
  return %0 : !v
}

// CHECK-LABEL: @each_trip_of_a_loop(
// CHECK: stablehlo.while({{.*}}) : tensor<64xbf16>, tensor<ui32>
// CHECK: (tensor<64xui16>) -> tensor<64xbf16>
// CHECK: stablehlo.return
func.func @each_trip_of_a_loop(%w: !v, %go: tensor<i1>) -> !v {
  %0 = stablehlo.while(%old = %w) : !v
  cond {
    stablehlo.return %go : tensor<i1>
  } do {
    %decay = stablehlo.constant dense<0.99> : !v
    %new = stablehlo.multiply %old, %decay : !v
    stablehlo.return %new : !v
  }
  return %0 : !v
}
