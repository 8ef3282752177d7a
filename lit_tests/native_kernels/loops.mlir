// REQUIRES: x86
// RUN: bf16-opt %s --bf16-native-kernels='instructions=avx512-bf16' --split-input-file | FileCheck %s

// CHECK-LABEL: @a_sum_and_what_follows_are_one_loop
// CHECK: custom_call @bf16lower$matmul$
// CHECK-NEXT: custom_call @bf16lower$loop$
// CHECK-NEXT: return
!half = tensor<512x512xbf16>
!wide = tensor<512x512xf32>
func.func @a_sum_and_what_follows_are_one_loop(%x: !half, %w: !half) -> !half {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!half, !half) -> !wide
  %1 = stablehlo.exponential %0 : !wide
  %2 = stablehlo.reduce(%1 init: %zero) applies stablehlo.add across dimensions = [1] : (!wide, tensor<f32>) -> tensor<512xf32>
  %3 = stablehlo.broadcast_in_dim %2, dims = [0] : (tensor<512xf32>) -> !wide
  %4 = stablehlo.divide %1, %3 : !wide
  %5 = stablehlo.convert %4 : (!wide) -> !half
  return %5 : !half
}

// -----

// CHECK-LABEL: @what_xla_fuses_as_well_is_left
// CHECK-NOT: bf16lower$loop
!half = tensor<512x512xbf16>
!wide = tensor<512x512xf32>
func.func @what_xla_fuses_as_well_is_left(%x: !half, %w: !half, %y: !wide) -> !wide {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!half, !half) -> !wide
  %1 = stablehlo.add %0, %y : !wide
  return %1 : !wide
}

// -----

// CHECK-LABEL: @with_no_native_product_nothing_changes
// CHECK-NOT: bf16lower$
!wide = tensor<512x512xf32>
func.func @with_no_native_product_nothing_changes(%x: !wide) -> tensor<512xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.exponential %x : !wide
  %1 = stablehlo.reduce(%0 init: %zero) applies stablehlo.add across dimensions = [1] : (!wide, tensor<f32>) -> tensor<512xf32>
  return %1 : tensor<512xf32>
}
