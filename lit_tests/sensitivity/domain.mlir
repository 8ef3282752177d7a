// RUN: bf16-opt %s --bf16-pipeline='matmul=all' --split-input-file --report=json | FileCheck %s

!m = tensor<64x64xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "domain"
func.func @root_of_a_difference(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %c = stablehlo.constant dense<1.0> : !m
  %1 = stablehlo.subtract %c, %0 : !m
  %2 = stablehlo.sqrt %1 : !m
  return %2 : !m
}

// -----

!m = tensor<64x64xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "domain"
func.func @a_negative_constant(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %c = stablehlo.constant dense<-1.0> : !m
  %1 = stablehlo.add %c, %0 : !m
  %2 = stablehlo.sqrt %1 : !m
  return %2 : !m
}

// -----

!m = tensor<64x64xf32>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code": "domain"
// CHECK: "code": "narrowed"
// CHECK-NOT: "code": "domain"
func.func @an_epsilon(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %c = stablehlo.constant dense<1.0e-5> : !m
  %1 = stablehlo.add %c, %0 : !m
  %2 = stablehlo.sqrt %1 : !m
  return %2 : !m
}

// -----

!m = tensor<64x64xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "domain"
func.func @an_angle(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = chlo.acos %0 : !m -> !m
  return %1 : !m
}
