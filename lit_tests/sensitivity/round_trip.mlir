// RUN: bf16-opt %s --split-input-file --bf16-upcast-softmax-xent | FileCheck %s

// CHECK-LABEL: @widened_product
// CHECK: %[[PRODUCT:.*]] = stablehlo.dot_general {{.*}}(tensor<8x32xbf16>, tensor<32x16xbf16>) -> tensor<8x16xf32>
// CHECK-NOT: bf16>
func.func @widened_product(%x: tensor<8x32xbf16>, %w: tensor<32x16xbf16>) -> tensor<8x16xf32> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<8x32xbf16>, tensor<32x16xbf16>) -> tensor<8x16xbf16>
  %1 = stablehlo.convert %0 : (tensor<8x16xbf16>) -> tensor<8x16xf32>
  return %1 : tensor<8x16xf32>
}

// -----

// To round an argument is all that this does, so it is meant.
// CHECK-LABEL: @rounded_argument
// CHECK: stablehlo.convert {{.*}} -> tensor<8xbf16>
func.func @rounded_argument(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = stablehlo.convert %x : (tensor<8xf32>) -> tensor<8xbf16>
  %1 = stablehlo.convert %0 : (tensor<8xbf16>) -> tensor<8xf32>
  return %1 : tensor<8xf32>
}
