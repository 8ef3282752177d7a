// RUN: bf16-opt %s --bf16-autocast='matmul=all target=tpu' --split-input-file --report=json | FileCheck %s

!m = tensor<256x256xf32>
!s = tensor<4x256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "stored-stack"
func.func @what_a_loop_saves_for_its_gradient(%x: !m, %w: !m, %go: tensor<i1>) -> !m {
  %at = stablehlo.constant dense<0> : tensor<i32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %blank = stablehlo.broadcast_in_dim %zero, dims = [] : (tensor<f32>) -> !s
  %last = stablehlo.while(%carry = %blank) : !s
  cond {
    stablehlo.return %go : tensor<i1>
  } do {
    %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
    %1 = stablehlo.reshape %0 : (!m) -> tensor<1x256x256xf32>
    %2 = stablehlo.dynamic_update_slice %carry, %1, %at, %at, %at
      : (!s, tensor<1x256x256xf32>, tensor<i32>, tensor<i32>, tensor<i32>) -> !s
    stablehlo.return %2 : !s
  }
  %3 = stablehlo.slice %last [0:1, 0:256, 0:256] : (!s) -> tensor<1x256x256xf32>
  %4 = stablehlo.reshape %3 : (tensor<1x256x256xf32>) -> !m
  %5 = stablehlo.tanh %4 : !m
  %grad = stablehlo.dot_general %x, %5, contracting_dims = [0] x [0] : (!m, !m) -> !m
  return %grad : !m
}
