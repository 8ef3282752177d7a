// RUN: bf16-opt - --mlir-print-op-generic --mlir-print-debuginfo < %s | FileCheck %s --check-prefix=GENERIC
// RUN: bf16-opt %s --emit-bytecode -o %t.bc
// RUN: bf16-opt %t.bc --mlir-print-debuginfo --mlir-print-local-scope | FileCheck %s --check-prefix=LOCAL

// GENERIC: "stablehlo.negate"(%arg0) : (tensor<f32>) -> tensor<f32> loc(#loc
// GENERIC: = loc("model.py":12:3)

// LOCAL: stablehlo.negate %arg0 : tensor<f32> loc("model.py":12:3)
func.func @main(%x: tensor<f32>) -> tensor<f32> {
  %0 = stablehlo.negate %x : tensor<f32> loc("model.py":12:3)
  return %0 : tensor<f32>
}
