// RUN: bf16-opt %s --bf16-tile-logits='target=cpu' -o %t.once
// RUN: bf16-opt %s --bf16-upcast-softmax-xent='target=cpu' -o %t.once
// RUN: FileCheck %s < %t.once
// RUN: bf16-opt %t.once --bf16-tile-logits='target=cpu' | diff %t.once -

!hidden = tensor<4096x64xf32>
!weights = tensor<64x32768xf32>
!logits = tensor<4096x32768xf32>
!rows = tensor<4096xf32>

// CHECK-LABEL: @logits_that_only_feed_a_loss
// CHECK-NOT: 4096x32768
// CHECK: stablehlo.while
// CHECK: stablehlo.exponential {{.*}} : tensor<256x32768xf32>
// CHECK-NOT: 4096x32768
func.func @logits_that_only_feed_a_loss(%h: !hidden, %w: !weights) -> !rows {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.dot_general %h, %w, contracting_dims = [1] x [0] : (!hidden, !weights) -> !logits
  %1 = stablehlo.exponential %0 : !logits
  %2 = stablehlo.reduce(%1 init: %zero) applies stablehlo.add across dimensions = [1] : (!logits, tensor<f32>) -> !rows
  return %2 : !rows
}

// CHECK-LABEL: @logits_that_are_returned
// CHECK-NOT: stablehlo.while
func.func @logits_that_are_returned(%h: !hidden, %w: !weights) -> (!rows, !logits) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.dot_general %h, %w, contracting_dims = [1] x [0] : (!hidden, !weights) -> !logits
  %1 = stablehlo.exponential %0 : !logits
  %2 = stablehlo.reduce(%1 init: %zero) applies stablehlo.add across dimensions = [1] : (!logits, tensor<f32>) -> !rows
  return %2, %0 : !rows, !logits
}
