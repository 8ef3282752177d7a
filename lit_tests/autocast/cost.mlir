// RUN: bf16-opt %s --bf16-autocast='target=cpu-bf16' | FileCheck %s
// RUN: bf16-opt %s --bf16-autocast='target=cpu' | not grep bf16

!m = tensor<1024x1024xf32>

// CHECK-LABEL: @a_large_product_pays
// CHECK: dot_general {{.*}}xbf16>)
func.func @a_large_product_pays(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %0 : !m
}

// CHECK-LABEL: @a_thin_one_does_not
// CHECK-NEXT: dot_general %arg0, %arg1
func.func @a_thin_one_does_not(%x: tensor<8x1024xf32>, %w: !m) -> tensor<8x1024xf32> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<8x1024xf32>, !m) -> tensor<8x1024xf32>
  return %0 : tensor<8x1024xf32>
}
