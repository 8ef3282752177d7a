// RUN: bf16-opt %s --bf16-store-state --split-input-file --report=json | FileCheck %s

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "no-state"
func.func @nothing_is_donated(%x: !m, %y: !m) -> !m {
  %0 = stablehlo.add %x, %y : !m
  return %0 : !m
}
