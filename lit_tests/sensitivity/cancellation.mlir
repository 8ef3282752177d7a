// RUN: bf16-opt %s --bf16-pipeline='matmul=all' --split-input-file --report=json | FileCheck %s

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "cancellation"
func.func @a_squared_distance(%x: !m, %w: !m) -> !m {
  %xx = stablehlo.multiply %x, %x : !m
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %n = stablehlo.reduce(%xx init: %zero) applies stablehlo.add across dimensions = [0] : (!m, tensor<f32>) -> tensor<256xf32>
  %norms = stablehlo.broadcast_in_dim %n, dims = [0] : (tensor<256xf32>) -> !m
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [0] x [0] : (!m, !m) -> !m
  %1 = stablehlo.subtract %norms, %0 : !m
  return %1 : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "cancellation"
func.func @spelled_with_a_power_and_a_sum(%x: !m, %w: !m) -> !m {
  %two = stablehlo.constant dense<2.0> : !m
  %xx = stablehlo.power %x, %two : !m
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %n = stablehlo.reduce(%xx init: %zero) applies stablehlo.add across dimensions = [0] : (!m, tensor<f32>) -> tensor<256xf32>
  %norms = stablehlo.broadcast_in_dim %n, dims = [0] : (tensor<256xf32>) -> !m
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [0] x [0] : (!m, !m) -> !m
  %1 = stablehlo.negate %0 : !m
  %2 = stablehlo.add %1, %norms : !m
  return %2 : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "narrowed"
func.func @a_sum_does_not_cancel(%x: !m, %w: !m) -> !m {
  %xx = stablehlo.multiply %x, %x : !m
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %n = stablehlo.reduce(%xx init: %zero) applies stablehlo.add across dimensions = [0] : (!m, tensor<f32>) -> tensor<256xf32>
  %norms = stablehlo.broadcast_in_dim %n, dims = [0] : (tensor<256xf32>) -> !m
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [0] x [0] : (!m, !m) -> !m
  %1 = stablehlo.add %norms, %0 : !m
  return %1 : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "narrowed"
// CHECK: "code": "residual"
func.func @a_residual_spelled_as_a_sum(%x: !m, %w: !m, %y: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.negate %y : !m
  %2 = stablehlo.add %0, %1 : !m
  %grad = stablehlo.dot_general %x, %2, contracting_dims = [0] x [0] : (!m, !m) -> !m
  return %grad : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "stored-result"
func.func @a_skip_connection(%x: !m, %w: !m, %y: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.add %0, %y : !m
  %grad = stablehlo.dot_general %x, %1, contracting_dims = [0] x [0] : (!m, !m) -> !m
  return %grad : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "residual"
func.func @a_residual_on_the_wire(%x: !m, %w: !m, %y: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = "stablehlo.all_reduce"(%0) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %total = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %total : tensor<f32>
  }) : (!m) -> !m
  %2 = stablehlo.subtract %1, %y : !m
  return %2 : !m
}

// -----

!h = tensor<256x256xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "residual"
func.func @a_16_bit_residual(%x: !h, %w: !h, %y: !h) -> !h {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!h, !h) -> !h
  %1 = stablehlo.subtract %0, %y : !h
  return %1 : !h
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "subtracted-mean"
func.func @a_mean_and_its_own_data(%x: !m) -> !m {
  %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %total = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %total : tensor<f32>
  }) : (!m) -> !m
  %1 = stablehlo.negate %0 : !m
  %2 = stablehlo.add %x, %1 : !m
  return %2 : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "cancellation"
func.func @the_square_of_a_magnitude(%x: !m, %w: !m) -> !m {
  %size = stablehlo.abs %x : !m
  %xx = stablehlo.multiply %size, %size : !m
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %n = stablehlo.reduce(%xx init: %zero) applies stablehlo.add across dimensions = [0] : (!m, tensor<f32>) -> tensor<256xf32>
  %norms = stablehlo.broadcast_in_dim %n, dims = [0] : (tensor<256xf32>) -> !m
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [0] x [0] : (!m, !m) -> !m
  %1 = stablehlo.subtract %norms, %0 : !m
  return %1 : !m
}
