// RUN: bf16-opt %s --bf16-pipeline='matmul=all' | FileCheck %s

// MLIR's Python bindings cannot read a complex constant, so no analysis may try.
// CHECK: stablehlo.constant dense<(1.000000e+00,2.000000e+00)> : tensor<complex<f32>>
// CHECK: stablehlo.dot_general {{.*}}(tensor<64x64xbf16>, tensor<64x64xbf16>)
func.func @main(%x: tensor<64x64xf32>) -> (tensor<complex<f32>>, tensor<64x64xf32>) {
  %0 = stablehlo.constant dense<(1.0, 2.0)> : tensor<complex<f32>>
  %1 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  return %0, %1 : tensor<complex<f32>>, tensor<64x64xf32>
}
