// RUN: bf16-opt %s --bf16-legalize-cpu='barriers=off' | FileCheck %s

!stored = tensor<4096x32xbf16>
!wide = tensor<4096x32xf32>

// CHECK-LABEL: @a_factor_of_all_terms_comes_out
// CHECK: stablehlo.optimization_barrier {{.*}} : tensor<4096x32xbf16>
// CHECK: stablehlo.reduce
// CHECK: stablehlo.multiply {{.*}} : tensor<32xf64>
// If that total has left the range, the terms are scaled first, as they were written.
// CHECK: stablehlo.case
// CHECK: stablehlo.multiply {{.*}} : tensor<4096x32xf32>
// CHECK: stablehlo.reduce
func.func @a_factor_of_all_terms_comes_out(%x: !stored, %w: tensor<32x32xbf16>, %scale: tensor<32xf32>) -> tensor<32xf32> {
  %h = stablehlo.convolution(%x, %w) dim_numbers = [b, f]x[i, o]->[b, f], window = {} {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (!stored, tensor<32x32xbf16>) -> !stored
  %0 = stablehlo.convert %h : (!stored) -> !wide
  %1 = stablehlo.broadcast_in_dim %scale, dims = [1] : (tensor<32xf32>) -> !wide
  %2 = stablehlo.multiply %0, %1 : !wide
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %3 = stablehlo.reduce(%2 init: %zero) applies stablehlo.add across dimensions = [0] : (!wide, tensor<f32>) -> tensor<32xf32>
  return %3 : tensor<32xf32>
}

// CHECK-LABEL: @a_mean_is_subtracted_before_the_sum
// CHECK: stablehlo.subtract {{.*}} : tensor<4096x32xf32>
// CHECK: stablehlo.reduce
// CHECK-NEXT: return
func.func @a_mean_is_subtracted_before_the_sum(%x: !stored, %w: tensor<32x32xbf16>, %mean: tensor<32xf32>) -> tensor<32xf32> {
  %h = stablehlo.convolution(%x, %w) dim_numbers = [b, f]x[i, o]->[b, f], window = {} {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (!stored, tensor<32x32xbf16>) -> !stored
  %0 = stablehlo.convert %h : (!stored) -> !wide
  %1 = stablehlo.broadcast_in_dim %mean, dims = [1] : (tensor<32xf32>) -> !wide
  %2 = stablehlo.subtract %0, %1 : !wide
  %3 = stablehlo.multiply %2, %2 : !wide
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %4 = stablehlo.reduce(%3 init: %zero) applies stablehlo.add across dimensions = [0] : (!wide, tensor<f32>) -> tensor<32xf32>
  return %4 : tensor<32xf32>
}

// CHECK-LABEL: @a_sum_of_unrounded_values_is_left
// CHECK-NEXT: broadcast_in_dim
// CHECK-NEXT: stablehlo.multiply {{.*}} : tensor<4096x32xf32>
func.func @a_sum_of_unrounded_values_is_left(%x: !wide, %scale: tensor<32xf32>) -> tensor<32xf32> {
  %0 = stablehlo.broadcast_in_dim %scale, dims = [1] : (tensor<32xf32>) -> !wide
  %1 = stablehlo.multiply %x, %0 : !wide
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %2 = stablehlo.reduce(%1 init: %zero) applies stablehlo.add across dimensions = [0] : (!wide, tensor<f32>) -> tensor<32xf32>
  return %2 : tensor<32xf32>
}
