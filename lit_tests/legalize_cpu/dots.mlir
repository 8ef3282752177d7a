// RUN: bf16-opt %s --bf16-legalize-cpu='barriers=on' | FileCheck %s --check-prefixes=CHECK,FENCED
// RUN: bf16-opt %s --bf16-legalize-cpu='barriers=off' | FileCheck %s --check-prefixes=CHECK,BARE
// RUN: bf16-opt %s --bf16-legalize-cpu='target=cpu' | FileCheck %s --check-prefixes=CHECK,WIDE

!half = tensor<512x512xbf16>
!full = tensor<512x512xf32>

// CHECK-LABEL: @a_transposed_left_operand
// FENCED-NEXT: stablehlo.transpose %arg0
// FENCED-NEXT: stablehlo.optimization_barrier
// FENCED: contracting_dims = [1] x [0]
// FENCED-NEXT: stablehlo.optimization_barrier
// BARE-NEXT: dot_general %arg0, %arg1, contracting_dims = [0] x [0]
// WIDE: dot_general {{.*}}(tensor<512x512xf32>, tensor<512x512xf32>)
func.func @a_transposed_left_operand(%x: !half, %g: !half) -> !full {
  %0 = stablehlo.dot_general %x, %g, contracting_dims = [0] x [0] : (!half, !half) -> !full
  return %0 : !full
}

// CHECK-LABEL: @a_vector_gets_a_second_row
// FENCED: dot_general {{.*}}(tensor<2x512xbf16>, tensor<512x512xbf16>) -> tensor<2x512xf32>
// BARE: dot_general {{.*}}(tensor<2x512xbf16>, tensor<512x512xbf16>) -> tensor<2x512xf32>
func.func @a_vector_gets_a_second_row(%x: tensor<512xbf16>, %w: !half) -> tensor<512xbf16> {
  %0 = stablehlo.dot_general %w, %x, contracting_dims = [1] x [0] : (!half, tensor<512xbf16>) -> tensor<512xbf16>
  return %0 : tensor<512xbf16>
}

// CHECK-LABEL: @f32_is_left_alone
// CHECK-NEXT: dot_general %arg0, %arg0, contracting_dims = [0] x [0]
// CHECK-NEXT: return
func.func @f32_is_left_alone(%x: !full) -> !full {
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0] : (!full, !full) -> !full
  return %0 : !full
}

// CHECK-LABEL: @a_rounded_operand_stays_rounded
// WIDE: stablehlo.reduce_precision {{.*}}, format = e8m7
// WIDE-NOT: stablehlo.reduce_precision
// CHECK: stablehlo.dot_general
func.func @a_rounded_operand_stays_rounded(%x: tensor<64x64xf32>, %w: tensor<64x64xbf16>) -> tensor<64x64xf32> {
  %0 = stablehlo.convert %x : (tensor<64x64xf32>) -> tensor<64x64xbf16>
  %1 = stablehlo.dot_general %0, %w, contracting_dims = [1] x [0] : (tensor<64x64xbf16>, tensor<64x64xbf16>) -> tensor<64x64xf32>
  return %1 : tensor<64x64xf32>
}
