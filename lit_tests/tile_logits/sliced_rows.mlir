// RUN: bf16-opt %s --bf16-tile-logits='target=cpu' -o %t.once
// RUN: FileCheck %s < %t.once
// RUN: bf16-opt %t.once --bf16-tile-logits='target=cpu' | diff %t.once -

!hidden = tensor<4096x64xf32>
!weights = tensor<64x32768xf32>
!logits = tensor<4096x32768xf32>
!shifted = tensor<4095x32768xf32>

// CHECK-LABEL: @the_slice_moves_to_after_the_loss
// CHECK: stablehlo.while
// CHECK: stablehlo.exponential {{.*}} : tensor<256x32768xf32>
// CHECK: stablehlo.slice {{.*}} [1:4096] : (tensor<4096xf32>) -> tensor<4095xf32>
func.func @the_slice_moves_to_after_the_loss(%h: !hidden, %w: !weights) -> tensor<4095xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.dot_general %h, %w, contracting_dims = [1] x [0] : (!hidden, !weights) -> !logits
  %1 = stablehlo.slice %0 [1:4096, 0:32768] : (!logits) -> !shifted
  %2 = stablehlo.exponential %1 : !shifted
  %3 = stablehlo.reduce(%2 init: %zero) applies stablehlo.add across dimensions = [1] : (!shifted, tensor<f32>) -> tensor<4095xf32>
  return %3 : tensor<4095xf32>
}

// CHECK-LABEL: @the_row_that_was_sliced_off_is_masked_in_a_sum_over_rows
// CHECK: stablehlo.while
// CHECK: stablehlo.select {{.*}} tensor<256x32768xf32>
// CHECK-NEXT: stablehlo.reduce
func.func @the_row_that_was_sliced_off_is_masked_in_a_sum_over_rows(%h: !hidden, %w: !weights) -> tensor<f32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.dot_general %h, %w, contracting_dims = [1] x [0] : (!hidden, !weights) -> !logits
  %1 = stablehlo.slice %0 [0:4095, 0:32768] : (!logits) -> !shifted
  %2 = stablehlo.exponential %1 : !shifted
  %3 = stablehlo.reduce(%2 init: %zero) applies stablehlo.add across dimensions = [0, 1] : (!shifted, tensor<f32>) -> tensor<f32>
  return %3 : tensor<f32>
}

// CHECK-LABEL: @rows_that_meet_their_neighbours_stay_whole
// CHECK-NOT: stablehlo.while
// CHECK: stablehlo.exponential {{.*}} : tensor<4095x32768xf32>
func.func @rows_that_meet_their_neighbours_stay_whole(%h: !hidden, %w: !weights) -> tensor<4095xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.dot_general %h, %w, contracting_dims = [1] x [0] : (!hidden, !weights) -> !logits
  %1 = stablehlo.slice %0 [0:4095, 0:32768] : (!logits) -> !shifted
  %2 = stablehlo.slice %0 [1:4096, 0:32768] : (!logits) -> !shifted
  %3 = stablehlo.subtract %1, %2 : !shifted
  %4 = stablehlo.exponential %3 : !shifted
  %5 = stablehlo.reduce(%4 init: %zero) applies stablehlo.add across dimensions = [1] : (!shifted, tensor<f32>) -> tensor<4095xf32>
  return %5 : tensor<4095xf32>
}
