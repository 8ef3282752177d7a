// RUN: bf16-opt %s --bf16-autocast='matmul=all target=tpu' | FileCheck %s
// RUN: bf16-opt %s --bf16-autocast='matmul=all target=cpu-bf16' | FileCheck %s --check-prefix=CPU

!m = tensor<256x256xf32>
!row = tensor<65536xf32>

// CHECK: stablehlo.reshape {{.*}} -> tensor<65536xbf16>
// CHECK: stablehlo.tanh {{.*}} : tensor<65536xf32>
// CPU: stablehlo.reshape {{.*}} -> tensor<65536xf32>
func.func @main(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.reshape %0 : (!m) -> !row
  %2 = stablehlo.tanh %1 : !row
  %3 = stablehlo.reshape %2 : (!row) -> !m
  %4 = stablehlo.dot_general %3, %w, contracting_dims = [1] x [1] : (!m, !m) -> !m
  return %4 : !m
}
