// RUN: bf16-opt %s --bf16-autocast='matmul=all target=gpu' | FileCheck %s

!x = tensor<64x128x16xf32>
!w = tensor<1x16x16xf32>
!b = tensor<16xf32>

// CHECK-LABEL: @a_hidden_bias_and_relu_join_their_convolution
// CHECK: stablehlo.add {{.*}}xbf16>
// CHECK: stablehlo.maximum {{.*}}xbf16>
func.func @a_hidden_bias_and_relu_join_their_convolution(%x: !x, %w: !w, %b: !b) -> !x {
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (!x, !w) -> !x
  %bias = stablehlo.broadcast_in_dim %b, dims = [2] : (!b) -> !x
  %1 = stablehlo.add %0, %bias : !x
  %zero = stablehlo.constant dense<0.0> : !x
  %2 = stablehlo.maximum %1, %zero : !x
  %3 = stablehlo.convolution(%2, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (!x, !w) -> !x
  return %3 : !x
}

// CHECK-LABEL: @a_bias_that_is_returned_is_added_in_f32
// CHECK: stablehlo.add {{.*}}xf32>
func.func @a_bias_that_is_returned_is_added_in_f32(%x: !x, %w: !w, %b: !b) -> !x {
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (!x, !w) -> !x
  %bias = stablehlo.broadcast_in_dim %b, dims = [2] : (!b) -> !x
  %1 = stablehlo.add %0, %bias : !x
  %zero = stablehlo.constant dense<0.0> : !x
  %2 = stablehlo.maximum %1, %zero : !x
  return %2 : !x
}

// CHECK-LABEL: @a_residual_is_added_in_f32
// CHECK: stablehlo.add {{.*}}xf32>
func.func @a_residual_is_added_in_f32(%x: !x, %w: !w, %b: !b) -> !x {
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (!x, !w) -> !x
  %1 = stablehlo.add %0, %x : !x
  %zero = stablehlo.constant dense<0.0> : !x
  %2 = stablehlo.maximum %1, %zero : !x
  %3 = stablehlo.convolution(%2, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (!x, !w) -> !x
  return %3 : !x
}
