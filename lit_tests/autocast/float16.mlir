// RUN: bf16-opt %s --bf16-autocast='matmul=all compute=float16' | FileCheck %s

!m = tensor<64x64xf32>

// CHECK-LABEL: @a_mask_saturates
// CHECK: stablehlo.clamp
func.func @a_mask_saturates(%x: !m, %w: !m, %keep: tensor<64x64xi1>) -> !m {
  %never = stablehlo.constant dense<-1.0e9> : !m
  %0 = stablehlo.select %keep, %x, %never : tensor<64x64xi1>, !m
  %1 = stablehlo.dot_general %0, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %1 : !m
}

// CHECK-LABEL: @a_scaled_value_overflows
// CHECK-NOT: stablehlo.clamp
func.func @a_scaled_value_overflows(%x: !m, %w: !m) -> !m {
  %scale = stablehlo.constant dense<65536.0> : !m
  %0 = stablehlo.multiply %x, %scale : !m
  %1 = stablehlo.dot_general %0, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %1 : !m
}
