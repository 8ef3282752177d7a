// RUN: bf16-opt %s --split-input-file --verify-diagnostics --bf16-autocast
// Without the pass, its refusal is missing.
// RUN: not bf16-opt %s --split-input-file --verify-diagnostics 2>&1 | FileCheck %s

func.func @on_the_next_line(%x: tensor<4xf32>, %y: tensor<3xf32>) -> tensor<4xf32> {
  // expected-error @+1 {{requires the same shape}}
  %0 = stablehlo.add %x, %y : (tensor<4xf32>, tensor<3xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}

// -----

func.func @by_regular_expression() {
  // expected-error-re @below {{custom op '{{[a-z.]+}}' is unknown}}
  stablehlo.absent
  return
}

// -----

// CHECK: diagnostics.mlir:22:4: error: expected error "calls itself" was not produced
// expected-error @unknown {{calls itself}}
func.func @main() {
  call @main() : () -> ()
  return
}
