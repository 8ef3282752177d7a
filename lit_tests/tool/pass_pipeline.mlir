// RUN: bf16-opt %s --pass-pipeline='builtin.module(cse,bf16-pipeline{matmul=all compute=float16})' \
// RUN:   --mlir-print-ir-after-all --mlir-timing 2> %t.err | FileCheck %s
// RUN: FileCheck %s --check-prefix=LOG < %t.err

// CHECK-NOT: IR Dump
// CHECK: %[[PRODUCT:.*]] = stablehlo.dot_general {{.*}}(tensor<64x64xf16>, tensor<64x64xf16>)
// CHECK-NEXT: return %[[PRODUCT]], %[[PRODUCT]]

// LOG: IR Dump After cse
// LOG-NOT: xf16
// LOG: IR Dump After bf16-autocast
// LOG: xf16
// LOG: IR Dump After bf16-stochastic-round
// LOG: Execution time report
// LOG: %)  read
// LOG: %)  bf16-autocast
// LOG: (100.0%)  Total
func.func @main(%x: tensor<64x64xf32>) -> (tensor<64x64xf32>, tensor<64x64xf32>) {
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  %1 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
  return %0, %1 : tensor<64x64xf32>, tensor<64x64xf32>
}

// RUN: not bf16-opt %s --bf16-pipeline=matmul=all,target=cpu 2>&1 | FileCheck %s --check-prefix=COMMA
// COMMA: options are separated by spaces
