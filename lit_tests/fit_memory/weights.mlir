// RUN: bf16-opt %s --bf16-fit-memory='target=cpu memory-budget=min' --split-input-file | FileCheck %s
// RUN: bf16-opt %s --bf16-fit-memory='target=cpu memory-budget=off' --split-input-file | FileCheck %s --check-prefix=OFF

// OFF-NOT: optimization_barrier
// OFF-NOT: stablehlo.while

!x = tensor<8x256xbf16>
!w = tensor<256x256xf32>
!narrow = tensor<256x256xbf16>

// CHECK-LABEL: @each_cast_waits_for_the_product_before_it
// CHECK: %[[FIRST:.*]] = stablehlo.dot
// CHECK-NEXT: %[[TIED:[0-9]+]]:2 = stablehlo.optimization_barrier {{.*}} %[[FIRST]], %arg2
// CHECK-NEXT: stablehlo.convert %[[TIED]]#1
func.func @each_cast_waits_for_the_product_before_it(%x: !x, %u: !w, %v: !w, %w: !w) -> !x {
  %0 = stablehlo.convert %u : (!w) -> !narrow
  %1 = stablehlo.convert %v : (!w) -> !narrow
  %2 = stablehlo.convert %w : (!w) -> !narrow
  %3 = stablehlo.dot %x, %0 : (!x, !narrow) -> !x
  %4 = stablehlo.dot %3, %1 : (!x, !narrow) -> !x
  %5 = stablehlo.dot %4, %2 : (!x, !narrow) -> !x
  return %5 : !x
}

// -----

// CHECK-LABEL: @a_large_table_is_cast_in_slices
// CHECK-NOT: 1024x16384xbf16
// CHECK: stablehlo.while
// CHECK: stablehlo.convert {{.*}} -> tensor<1024x1024xbf16>
// CHECK-NOT: 1024x16384xbf16
func.func @a_large_table_is_cast_in_slices(%x: tensor<8x1024xbf16>, %w: tensor<1024x16384xf32>) -> tensor<8x16384xf32> {
  %0 = stablehlo.convert %w : (tensor<1024x16384xf32>) -> tensor<1024x16384xbf16>
  %1 = stablehlo.dot_general %x, %0, contracting_dims = [1] x [0] : (tensor<8x1024xbf16>, tensor<1024x16384xbf16>) -> tensor<8x16384xf32>
  return %1 : tensor<8x16384xf32>
}
