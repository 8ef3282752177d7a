// REQUIRES: x86
// RUN: bf16-opt %s --bf16-autocast='target=cpu' --bf16-convolutions='target=cpu' --bf16-native-kernels='target=cpu instructions=avx2' | FileCheck %s
// RUN: bf16-opt %s --bf16-pipeline='target=cpu' | FileCheck %s --check-prefix=UNNAMED

// UNNAMED-NOT: bf16lower$

!square = tensor<512x512xf32>
!images = tensor<4x16x16x64xf32>
!kernel = tensor<3x3x64x64xf32>

// CHECK-LABEL: @f32_operands_reach_the_kernel_uncast_and_untransposed
// CHECK-NEXT: custom_call @bf16lower$matmul${{.*}}(%arg0, %arg1)
// CHECK-NEXT: return
func.func @f32_operands_reach_the_kernel_uncast_and_untransposed(%x: !square, %w: !square) -> !square {
  %t = stablehlo.transpose %w, dims = [1, 0] : (!square) -> !square
  %0 = stablehlo.dot_general %x, %t, contracting_dims = [1] x [0] : (!square, !square) -> !square
  return %0 : !square
}

// CHECK-LABEL: @a_convolution_is_not_padded_first
// CHECK-NOT: stablehlo.pad
// CHECK: custom_call @bf16lower$convolution$
func.func @a_convolution_is_not_padded_first(%x: !images, %w: !kernel) -> !images {
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[1, 1], [1, 1]]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (!images, !kernel) -> !images
  return %0 : !images
}

// CHECK-LABEL: @the_gradient_of_its_weights
// CHECK: custom_call @bf16lower$weight_gradient$
func.func @the_gradient_of_its_weights(%x: !images, %g: !images) -> !kernel {
  %0 = stablehlo.convolution(%x, %g) dim_numbers = [f, 0, 1, b]x[i, 0, 1, o]->[0, 1, b, f], window = {pad = [[1, 1], [1, 1]]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (!images, !images) -> !kernel
  return %0 : !kernel
}

// CHECK-LABEL: @a_convolution_in_groups_is_left
// CHECK-NOT: bf16lower$
func.func @a_convolution_in_groups_is_left(%x: !images, %w: tensor<3x3x32x64xf32>) -> !images {
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {pad = [[1, 1], [1, 1]]} {batch_group_count = 1 : i64, feature_group_count = 2 : i64} : (!images, tensor<3x3x32x64xf32>) -> !images
  return %0 : !images
}

// CHECK-LABEL: @highest_precision_is_left
// CHECK-NOT: bf16lower$
func.func @highest_precision_is_left(%x: !square, %w: !square) -> !square {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0], precision = [HIGHEST, HIGHEST] : (!square, !square) -> !square
  return %0 : !square
}

// CHECK-LABEL: @a_few_rows_are_left
// CHECK-NOT: bf16lower$
func.func @a_few_rows_are_left(%x: tensor<16x512xf32>, %w: !square) -> tensor<16x512xf32> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<16x512xf32>, !square) -> tensor<16x512xf32>
  return %0 : tensor<16x512xf32>
}

// CHECK-LABEL: @scores_that_are_ranked_are_left
// CHECK-NOT: bf16lower$
func.func @scores_that_are_ranked_are_left(%x: !square, %w: !square) -> tensor<512x4xi32> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!square, !square) -> !square
  %values, %places = chlo.top_k(%0, k = 4) : !square -> (tensor<512x4xf32>, tensor<512x4xi32>)
  return %places : tensor<512x4xi32>
}
