// RUN: bf16-opt %s --bf16-pipeline='matmul=all' --split-input-file --report=json | FileCheck %s

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "narrowed"
// CHECK: "code": "exponential"
func.func @scores(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.exponential %0 : !m
  %grad = stablehlo.dot_general %x, %1, contracting_dims = [0] x [0] : (!m, !m) -> !m
  return %grad : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "exponential"
func.func @the_wire(%x: !m) -> !m {
  %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %total = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %total : tensor<f32>
  }) : (!m) -> !m
  %1 = stablehlo.exponential %0 : !m
  return %1 : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "stored-result"
func.func @a_sigmoid(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %one = stablehlo.constant dense<1.0> : !m
  %1 = stablehlo.exponential %0 : !m
  %2 = stablehlo.add %one, %1 : !m
  %3 = stablehlo.divide %one, %2 : !m
  %grad = stablehlo.dot_general %x, %3, contracting_dims = [0] x [0] : (!m, !m) -> !m
  return %grad : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "exponential"
// CHECK: "code": "softmax-gradient"
func.func @the_gradient_of_a_softmax(%x: !m, %w: !m, %v: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.exponential %0 : !m
  %2 = stablehlo.dot_general %1, %v, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %3 = stablehlo.dot_general %2, %v, contracting_dims = [1] x [1] : (!m, !m) -> !m
  %4 = stablehlo.multiply %3, %1 : !m
  %grad = stablehlo.dot_general %x, %4, contracting_dims = [0] x [0] : (!m, !m) -> !m
  return %grad : !m
}

// -----

!h = tensor<64x64xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "power"
func.func @a_high_power(%x: !h, %w: !h) -> !h {
  %0 = stablehlo.add %x, %w : !h
  %c = stablehlo.constant dense<100.0> : !h
  %1 = stablehlo.power %0, %c : !h
  %2 = stablehlo.dot_general %1, %w, contracting_dims = [1] x [0] : (!h, !h) -> !h
  return %2 : !h
}

// -----

!h = tensor<64x64xbf16>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code": "power"
// CHECK: "code": "already-narrow"
// CHECK-NOT: "code": "power"
func.func @a_cube(%x: !h, %w: !h) -> !h {
  %0 = stablehlo.add %x, %w : !h
  %c = stablehlo.constant dense<3.0> : !h
  %1 = stablehlo.power %0, %c : !h
  %2 = stablehlo.dot_general %1, %w, contracting_dims = [1] x [0] : (!h, !h) -> !h
  return %2 : !h
}
