// RUN: bf16-opt %s --bf16-legalize-cpu='target=cpu barriers=off' | FileCheck %s
// RUN: bf16-opt %s --bf16-legalize-cpu='target=cpu-bf16 barriers=off' | not grep xf32
// RUN: bf16-opt %s --bf16-legalize-cpu='target=cpu barriers=on' | not grep xf32

!large = tensor<256x256xbf16>
!small = tensor<16x16xbf16>

// CHECK-LABEL: @a_large_product_is_taken_in_f32
// CHECK-NEXT: stablehlo.optimization_barrier %arg0, %arg1
// CHECK: stablehlo.dot_general {{.*}} (tensor<256x256xf32>, tensor<256x256xf32>) -> tensor<256x256xf32>
// CHECK-NEXT: stablehlo.convert {{.*}} -> tensor<256x256xbf16>
func.func @a_large_product_is_taken_in_f32(%x: !large, %w: !large) -> !large {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [0] x [0] : (!large, !large) -> !large
  return %0 : !large
}

// CHECK-LABEL: @a_small_one_is_left_alone
// CHECK-NEXT: stablehlo.dot_general
// CHECK-NEXT: return
func.func @a_small_one_is_left_alone(%x: !small, %w: !small) -> !small {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [0] x [0] : (!small, !small) -> !small
  return %0 : !small
}
