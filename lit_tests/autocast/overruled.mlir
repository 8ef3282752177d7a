// RUN: bf16-opt %s --bf16-autocast='matmul=all narrow=matmul#1' | FileCheck %s

!m = tensor<64x64xf32>

// CHECK-LABEL: @only_the_named_angle_is_narrowed
// CHECK: dot_general {{.*}}(tensor<64x64xf32>, tensor<64x64xf32>)
// CHECK: dot_general {{.*}}(tensor<64x64xbf16>, tensor<64x64xbf16>)
func.func @only_the_named_angle_is_narrowed(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.sine %0 : !m
  %2 = stablehlo.dot_general %1, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %3 = stablehlo.sine %2 : !m
  return %3 : !m
}
