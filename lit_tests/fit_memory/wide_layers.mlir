// RUN: bf16-opt %s --bf16-fit-memory='target=cpu memory-budget=min' --split-input-file | FileCheck %s

!x = tensor<4096x16xf32>
!hidden = tensor<4096x256xf32>

// CHECK-LABEL: @a_hidden_layer_runs_by_rows
// CHECK: stablehlo.while
// CHECK: stablehlo.tanh {{.*}} : tensor<256x256xf32>
// CHECK-NOT: 4096x256
func.func @a_hidden_layer_runs_by_rows(%x: !x, %up: tensor<16x256xf32>, %down: tensor<256x16xf32>) -> !x {
  %0 = stablehlo.dot_general %x, %up, contracting_dims = [1] x [0] : (!x, tensor<16x256xf32>) -> !hidden
  %1 = stablehlo.tanh %0 : !hidden
  %2 = stablehlo.dot_general %1, %down, contracting_dims = [1] x [0] : (!hidden, tensor<256x16xf32>) -> !x
  return %2 : !x
}

// -----

!x = tensor<4096x16xf32>
!hidden = tensor<4096x256xf32>

// CHECK-LABEL: @one_that_is_returned_stays_whole
// CHECK-NOT: stablehlo.while
func.func @one_that_is_returned_stays_whole(%x: !x, %up: tensor<16x256xf32>, %down: tensor<256x16xf32>) -> (!x, !hidden) {
  %0 = stablehlo.dot_general %x, %up, contracting_dims = [1] x [0] : (!x, tensor<16x256xf32>) -> !hidden
  %1 = stablehlo.tanh %0 : !hidden
  %2 = stablehlo.dot_general %1, %down, contracting_dims = [1] x [0] : (!hidden, tensor<256x16xf32>) -> !x
  return %2, %1 : !x, !hidden
}
