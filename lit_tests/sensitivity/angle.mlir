// RUN: bf16-opt %s --bf16-pipeline='matmul=all' --split-input-file --report=json | FileCheck %s

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "angle"
func.func @an_operand(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.sine %0 : !m
  return %1 : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "angle"
func.func @through_a_square(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = chlo.square %0 : !m -> !m
  %2 = stablehlo.sine %1 : !m
  return %2 : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "narrowed"
// CHECK: "code": "angle"
func.func @behind_a_function_the_accumulator_is_enough(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.tanh %0 : !m
  %2 = stablehlo.sine %1 : !m
  %grad = stablehlo.dot_general %x, %2, contracting_dims = [0] x [0] : (!m, !m) -> !m
  return %grad : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "angle"
func.func @the_wire(%x: !m) -> !m {
  %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %total = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %total : tensor<f32>
  }) : (!m) -> !m
  %1 = stablehlo.cosine %0 : !m
  return %1 : !m
}

// -----

!h = tensor<256x256xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "angle"
func.func @a_16_bit_program(%x: !h, %y: !h) -> !h {
  %0 = stablehlo.multiply %x, %y : !h
  %1 = stablehlo.sine %0 : !h
  return %1 : !h
}

// -----

!m = tensor<256x256xf32>
!c = tensor<256x256xcomplex<f32>>

// CHECK-LABEL: "decisions"
// CHECK: "code": "angle"
func.func @a_complex_exponential(%x: !m, %w: !m) -> !c {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.convert %0 : (!m) -> !c
  %i = stablehlo.constant dense<(0.0, 1.0)> : !c
  %2 = stablehlo.multiply %i, %1 : !c
  %3 = stablehlo.exponential %2 : !c
  return %3 : !c
}
