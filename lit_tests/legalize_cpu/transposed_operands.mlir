// RUN: bf16-opt %s --bf16-legalize-cpu='target=cpu' | FileCheck %s

!wide = tensor<2048x1024xf32>
!thin = tensor<2048x64xf32>

// CHECK-LABEL: @the_larger_operand_would_be_transposed
// CHECK: stablehlo.dot_general %arg1, %arg0
// CHECK-NOT: stablehlo.transpose
func.func @the_larger_operand_would_be_transposed(%g: !wide, %x: !thin) -> tensor<64x1024xf32> {
  %0 = stablehlo.dot_general %g, %x, contracting_dims = [0] x [0] : (!wide, !thin) -> tensor<1024x64xf32>
  %1 = stablehlo.transpose %0, dims = [1, 0] : (tensor<1024x64xf32>) -> tensor<64x1024xf32>
  return %1 : tensor<64x1024xf32>
}

// CHECK-LABEL: @the_smaller_one_is
// CHECK: stablehlo.dot_general %arg0, %arg1
// CHECK: stablehlo.transpose
func.func @the_smaller_one_is(%g: !thin, %x: !wide) -> tensor<1024x64xf32> {
  %0 = stablehlo.dot_general %g, %x, contracting_dims = [0] x [0] : (!thin, !wide) -> tensor<64x1024xf32>
  %1 = stablehlo.transpose %0, dims = [1, 0] : (tensor<64x1024xf32>) -> tensor<1024x64xf32>
  return %1 : tensor<1024x64xf32>
}
