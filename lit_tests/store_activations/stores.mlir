// RUN: bf16-opt %s --bf16-autocast='matmul=all target=tpu' | FileCheck %s
// RUN: bf16-opt %s --bf16-autocast='matmul=all target=gpu' | FileCheck %s --check-prefix=GPU
// RUN: bf16-opt %s --bf16-autocast='matmul=all target=tpu memory=false' -o %t
// RUN: not grep 'dot_general.*-> tensor<256x256xbf16>' %t
// RUN: bf16-opt %t --bf16-store-activations='target=tpu' | FileCheck %s

!m = tensor<256x256xf32>

// CHECK-LABEL: @only_the_hidden_result_is_stored_in_bf16
// CHECK: dot_general {{.*}} -> tensor<256x256xbf16>
// CHECK: stablehlo.tanh {{.*}} : tensor<256x256xf32>
// CHECK: dot_general {{.*}} -> tensor<256x256xf32>
func.func @only_the_hidden_result_is_stored_in_bf16(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.tanh %0 : !m
  %2 = stablehlo.dot_general %1, %w, contracting_dims = [1] x [1] : (!m, !m) -> !m
  return %2 : !m
}

// CHECK-LABEL: @scores_stay_f32
// CHECK: dot_general {{.*}} -> tensor<256x256xf32>
// CHECK-NEXT: stablehlo.exponential
func.func @scores_stay_f32(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.exponential %0 : !m
  %2 = stablehlo.dot_general %1, %w, contracting_dims = [1] x [1] : (!m, !m) -> !m
  return %2 : !m
}

// CHECK-LABEL: @a_prediction_meets_its_target_in_f32
// CHECK: dot_general {{.*}} -> tensor<256x256xf32>
// CHECK-NEXT: stablehlo.subtract
func.func @a_prediction_meets_its_target_in_f32(%x: !m, %w: !m, %y: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.subtract %0, %y : !m
  %2 = stablehlo.dot_general %x, %1, contracting_dims = [0] x [0] : (!m, !m) -> !m
  return %2 : !m
}

// CHECK-LABEL: @what_is_needed_late_is_rebuilt
// CHECK: %[[SAVED:.*]] = stablehlo.dot_general {{.*}} -> tensor<256x256xbf16>
// CHECK: stablehlo.tanh
// CHECK: stablehlo.optimization_barrier %[[SAVED]]
// CHECK: stablehlo.tanh
func.func @what_is_needed_late_is_rebuilt(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.tanh %0 : !m
  %2 = stablehlo.dot_general %1, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %3 = stablehlo.dot_general %2, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %4 = stablehlo.dot_general %3, %w, contracting_dims = [1] x [1] : (!m, !m) -> !m
  %5 = stablehlo.multiply %4, %1 : !m
  %6 = stablehlo.dot_general %x, %5, contracting_dims = [0] x [0] : (!m, !m) -> !m
  return %6 : !m
}

// CHECK-LABEL: @cudnn_needs_a_bf16_result
// CHECK: (tensor<2x8x16xbf16>, tensor<1x16x16xbf16>) -> tensor<2x8x16xf32>
// GPU-LABEL: @cudnn_needs_a_bf16_result
// GPU: (tensor<2x8x16xbf16>, tensor<1x16x16xbf16>) -> tensor<2x8x16xbf16>
func.func @cudnn_needs_a_bf16_result(%x: tensor<2x8x16xf32>, %w: tensor<1x16x16xf32>) -> tensor<2x8x16xf32> {
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<2x8x16xf32>, tensor<1x16x16xf32>) -> tensor<2x8x16xf32>
  return %0 : tensor<2x8x16xf32>
}
