// RUN: bf16-opt %s --allow-unregistered-dialect --bf16-pipeline='matmul=all' | FileCheck %s
// RUN: not bf16-opt %s 2>&1 | FileCheck %s --check-prefix=REFUSED

// CHECK: "vendor.op"(%arg0) : (tensor<64x64xf32>) -> tensor<64x64xf32>
// CHECK: stablehlo.dot_general {{.*}}(tensor<64x64xbf16>, tensor<64x64xbf16>)
// REFUSED: unregistered_dialect.mlir:8:{{[0-9]+}}: error: {{.*}}; pass --allow-unregistered-dialect.
func.func @main(%x: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %0 = "vendor.op"(%x) : (tensor<64x64xf32>) -> tensor<64x64xf32>
  %1 = stablehlo.dot_general %0, %0, contracting_dims = [1] x [0] : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  return %1 : tensor<64x64xf32>
}
