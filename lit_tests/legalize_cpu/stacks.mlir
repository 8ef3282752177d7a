// RUN: bf16-opt %s --bf16-legalize-cpu='barriers=on' | FileCheck %s
// RUN: bf16-opt %s --bf16-legalize-cpu='barriers=off' | not grep ui16

!stack = tensor<8x4096xbf16>
!layer = tensor<1x4096xbf16>

// A stack that is written travels as integers, and one that is only read is not copied for that.
// The last carry is computed with.
// CHECK: stablehlo.while({{.*}}) : tensor<8x4096xbf16>, tensor<8x4096xui16>, tensor<1x4096xbf16>
// CHECK: stablehlo.dynamic_slice {{.*}} -> tensor<1x4096xui16>
// CHECK: stablehlo.dynamic_update_slice {{.*}} -> tensor<8x4096xui16>
func.func @main(%weights: !stack, %empty: !stack, %x: !layer, %at: tensor<i32>, %go: tensor<i1>) -> !stack {
  %0:3 = stablehlo.while(%read = %weights, %written = %empty, %old = %x) : !stack, !stack, !layer
  cond {
    stablehlo.return %go : tensor<i1>
  } do {
    %w = stablehlo.dynamic_slice %read, %at, %at, sizes = [1, 4096] : (!stack, tensor<i32>, tensor<i32>) -> !layer
    %new = stablehlo.multiply %old, %w : !layer
    %saved = stablehlo.dynamic_update_slice %written, %new, %at, %at : (!stack, !layer, tensor<i32>, tensor<i32>) -> !stack
    stablehlo.return %read, %saved, %new : !stack, !stack, !layer
  }
  return %0#1 : !stack
}
