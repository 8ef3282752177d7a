// RUN: bf16-opt %s --bf16-tile-logits='target=gpu' | FileCheck %s

!hidden = tensor<16384x64xf32>
!weights = tensor<64x32768xf32>
!logits = tensor<16384x32768xf32>
!rows = tensor<16384xf32>
!labels = tensor<16384x1xi32>
#by_row = #stablehlo.scatter<inserted_window_dims = [1], input_batching_dims = [0], scatter_indices_batching_dims = [0], scatter_dims_to_operand_dims = [1], index_vector_dim = 1>

// CHECK-LABEL: @one_number_is_added_to_each_row_of_zeros
// CHECK: stablehlo.while
// CHECK-NOT: stablehlo.scatter
// CHECK: stablehlo.compare EQ, {{.*}} -> tensor<4096x32768xi1>
// CHECK-NOT: stablehlo.scatter
func.func @one_number_is_added_to_each_row_of_zeros(%h: !hidden, %w: !weights, %y: !labels, %g: !rows) -> (!rows, !hidden) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.dot_general %h, %w, contracting_dims = [1] x [0] : (!hidden, !weights) -> !logits
  %1 = stablehlo.exponential %0 : !logits
  %2 = stablehlo.reduce(%1 init: %zero) applies stablehlo.add across dimensions = [1] : (!logits, tensor<f32>) -> !rows
  %blank = stablehlo.broadcast_in_dim %zero, dims = [] : (tensor<f32>) -> !logits
  %3 = "stablehlo.scatter"(%blank, %y, %g) <{scatter_dimension_numbers = #by_row}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %sum = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %sum : tensor<f32>
  }) : (!logits, !labels, !rows) -> !logits
  %4 = stablehlo.add %1, %3 : !logits
  %5 = stablehlo.dot_general %4, %w, contracting_dims = [1] x [1] : (!logits, !weights) -> !hidden
  return %2, %5 : !rows, !hidden
}

// CHECK-LABEL: @it_is_added_to_other_numbers
// CHECK: stablehlo.while
// CHECK: stablehlo.scatter
func.func @it_is_added_to_other_numbers(%h: !hidden, %w: !weights, %y: !labels, %g: !rows) -> (!rows, !hidden) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.dot_general %h, %w, contracting_dims = [1] x [0] : (!hidden, !weights) -> !logits
  %1 = stablehlo.exponential %0 : !logits
  %2 = stablehlo.reduce(%1 init: %zero) applies stablehlo.add across dimensions = [1] : (!logits, tensor<f32>) -> !rows
  %3 = "stablehlo.scatter"(%1, %y, %g) <{scatter_dimension_numbers = #by_row}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %sum = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %sum : tensor<f32>
  }) : (!logits, !labels, !rows) -> !logits
  %4 = stablehlo.dot_general %3, %w, contracting_dims = [1] x [1] : (!logits, !weights) -> !hidden
  return %2, %4 : !rows, !hidden
}
