// RUN: not bf16-opt %s --verify-diagnostics 2>&1 | FileCheck %s

// CHECK: unexpected_diagnostic.mlir:9:10: error: unexpected error: use of undeclared
// CHECK: unexpected_diagnostic.mlir:7:6: error: expected error "undeclared" was not produced

func.func @on_another_line() -> tensor<f32> {
  // expected-error @+1 {{undeclared}}
  %0 = stablehlo.constant dense<0.0> : tensor<f32>
  return %1 : tensor<f32>
}
