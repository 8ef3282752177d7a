// RUN: bf16-opt %s --bf16-store-constants='min_bytes=16' | FileCheck %s

!v = tensor<4xf32>

// CHECK-LABEL: @weights_are_stored
// CHECK: %[[W:.*]] = stablehlo.constant {{.*}} : tensor<4xbf16>
// CHECK: stablehlo.convert %[[W]]
func.func @weights_are_stored(%x: !v) -> !v {
  %w = stablehlo.constant dense<[0.3, -1.1, 0.7, 0.2]> : !v
  %0 = stablehlo.multiply %x, %w : !v
  return %0 : !v
}

// CHECK-LABEL: @large_integers_stay
// CHECK-NOT: xbf16>
func.func @large_integers_stay(%x: !v) -> !v {
  %w = stablehlo.constant dense<[1001.0, 7.0, 30001.0, 2.0]> : !v
  %0 = stablehlo.multiply %x, %w : !v
  return %0 : !v
}

// CHECK-LABEL: @a_fine_grid_stays
// CHECK-NOT: xbf16>
func.func @a_fine_grid_stays(%x: !v) -> !v {
  %w = stablehlo.constant dense<[1.001, 1.002, 1.003, 1.004]> : !v
  %0 = stablehlo.multiply %x, %w : !v
  return %0 : !v
}

// CHECK-LABEL: @angles_stay
// CHECK-NOT: xbf16>
func.func @angles_stay(%x: !v) -> !v {
  %w = stablehlo.constant dense<[0.3, -1.1, 0.7, 0.2]> : !v
  %0 = stablehlo.multiply %x, %w : !v
  %1 = stablehlo.sine %0 : !v
  return %1 : !v
}

// CHECK-LABEL: @a_small_constant_stays
// CHECK-NOT: xbf16>
func.func @a_small_constant_stays() -> tensor<2xf32> {
  %w = stablehlo.constant dense<[0.3, -1.1]> : tensor<2xf32>
  return %w : tensor<2xf32>
}
