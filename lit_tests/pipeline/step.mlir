// RUN: bf16-opt %s --bf16-pipeline='matmul=all target=cpu-bf16' -o %t.once
// RUN: FileCheck %s < %t.once
// RUN: bf16-opt %t.once --bf16-pipeline='matmul=all target=cpu-bf16' | diff %t.once -
// RUN: bf16-opt %s -o %t.before
// RUN: bf16-opt %s --bf16-pipeline='matmul=off rounding=nearest upcast=false' | diff %t.before -

!half = tensor<64x64xbf16>
!full = tensor<64x64xf32>

// CHECK: %arg2: tensor<2xui32>)
// CHECK: dot_general {{.*}}(tensor<64x64xbf16>, tensor<64x64xbf16>) -> tensor<64x64xf32>
// CHECK: stablehlo.log {{.*}} : tensor<64x64xf32>
// CHECK: @example.unknown({{.*}}) : (tensor<64x64xbf16>)
// CHECK: (tensor<64x64xui16>) -> tensor<64x64xbf16>
func.func @main(%w: !half, %x: !full) -> (!half, !full, !half) {
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : (!full, !full) -> !full
  %1 = stablehlo.log %w : !half
  %2 = stablehlo.custom_call @example.unknown(%1) : (!half) -> !half
  %decay = stablehlo.constant dense<0.99> : !half
  %3 = stablehlo.multiply %w, %decay : !half
  return %3, %0, %2 : !half, !full, !half
}
