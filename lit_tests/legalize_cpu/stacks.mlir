// RUN: bf16-opt %s --bf16-legalize-cpu='barriers=on' | FileCheck %s
// RUN: bf16-opt %s --bf16-legalize-cpu='barriers=off' | not grep ui16

!stack = tensor<8x4096xbf16>
!layer = tensor<1x4096xbf16>

// The stack is only sliced, so it travels as integers. The other carry is computed with.
// CHECK: stablehlo.while({{.*}}) : tensor<8x4096xui16>, tensor<1x4096xbf16>
// CHECK: stablehlo.dynamic_slice {{.*}} -> tensor<1x4096xui16>
func.func @main(%weights: !stack, %x: !layer, %at: tensor<i32>, %go: tensor<i1>) -> !layer {
  %0:2 = stablehlo.while(%stack = %weights, %old = %x) : !stack, !layer
  cond {
    stablehlo.return %go : tensor<i1>
  } do {
    %w = stablehlo.dynamic_slice %stack, %at, %at, sizes = [1, 4096] : (!stack, tensor<i32>, tensor<i32>) -> !layer
    %new = stablehlo.multiply %old, %w : !layer
    stablehlo.return %stack, %new : !stack, !layer
  }
  return %0#1 : !layer
}
