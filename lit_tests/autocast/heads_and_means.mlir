// RUN: bf16-opt %s --split-input-file --bf16-autocast='target=gpu keep=matmul#1:mean' | FileCheck %s

// A last matmul with few outputs stays in f32. The one before it has its means kept.
// CHECK-LABEL: @head
// CHECK: stablehlo.dot_general {{.*}}(tensor<64x32xbf16>, tensor<32x32xbf16>)
// CHECK: stablehlo.dot_general {{.*}}[HIGHEST, HIGHEST] {{.*}}(tensor<1x32xf32>, tensor<32x32xf32>)
// CHECK: stablehlo.dot_general {{.*}}[HIGHEST, HIGHEST] {{.*}}(tensor<64x32xf32>, tensor<32x1xf32>)
// CHECK: stablehlo.dot_general {{.*}}(tensor<64x32xbf16>, tensor<32x32xbf16>)
// CHECK: stablehlo.dot_general {{.*}}[HIGHEST, HIGHEST] {{.*}}(tensor<64x32xf32>, tensor<32x4xf32>)
func.func @head(%x: tensor<64x32xf32>, %w: tensor<32x32xf32>, %head: tensor<32x4xf32>) -> tensor<64x4xf32> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<64x32xf32>, tensor<32x32xf32>) -> tensor<64x32xf32>
  %1 = stablehlo.dot_general %0, %w, contracting_dims = [1] x [0] : (tensor<64x32xf32>, tensor<32x32xf32>) -> tensor<64x32xf32>
  %2 = stablehlo.dot_general %1, %head, contracting_dims = [1] x [0] : (tensor<64x32xf32>, tensor<32x4xf32>) -> tensor<64x4xf32>
  return %2 : tensor<64x4xf32>
}

// -----

// A bottleneck is not last, and a few rows are not a few outputs.
// CHECK-LABEL: @bottleneck
// CHECK: stablehlo.dot_general {{.*}}(tensor<4x32xbf16>, tensor<32x8xbf16>)
// CHECK: stablehlo.dot_general {{.*}}(tensor<4x8xbf16>, tensor<8x32xbf16>)
func.func @bottleneck(%x: tensor<4x32xf32>, %down: tensor<32x8xf32>, %up: tensor<8x32xf32>) -> tensor<4x32xf32> {
  %0 = stablehlo.tanh %x : tensor<4x32xf32>
  %1 = stablehlo.dot_general %0, %down, contracting_dims = [1] x [0] : (tensor<4x32xf32>, tensor<32x8xf32>) -> tensor<4x8xf32>
  %2 = stablehlo.dot_general %1, %up, contracting_dims = [1] x [0] : (tensor<4x8xf32>, tensor<8x32xf32>) -> tensor<4x32xf32>
  return %2 : tensor<4x32xf32>
}
