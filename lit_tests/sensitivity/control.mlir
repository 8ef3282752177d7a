// RUN: bf16-opt %s --bf16-pipeline='matmul=all' --split-input-file --report=json | FileCheck %s

!m = tensor<64x64xf32>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code": "narrowed"
// CHECK: "code": "control"
// CHECK-NOT: "code": "narrowed"
func.func @a_residual(%x: !m, %w: !m, %limit: tensor<f32>) -> !m {
  %0 = stablehlo.while(%s = %x) : !m
  cond {
    %at = stablehlo.slice %s [0:1, 0:1] : (!m) -> tensor<1x1xf32>
    %e = stablehlo.reshape %at : (tensor<1x1xf32>) -> tensor<f32>
    %go = stablehlo.compare GT, %e, %limit : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %p = stablehlo.dot_general %s, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
    %y = stablehlo.tanh %p : !m
    stablehlo.return %y : !m
  }
  return %0 : !m
}

// -----

!m = tensor<64x64xf32>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code": "control"
// CHECK: "code": "narrowed"
// CHECK-NOT: "code": "control"
func.func @through_a_ranking(%x: !m, %w: !m, %limit: tensor<f32>) -> !m {
  %0 = stablehlo.while(%s = %x) : !m
  cond {
    %at = stablehlo.slice %s [0:1, 0:1] : (!m) -> tensor<1x1xf32>
    %e = stablehlo.reshape %at : (tensor<1x1xf32>) -> tensor<f32>
    %go = stablehlo.compare GT, %e, %limit : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %p = stablehlo.dot_general %s, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
    %y, %i = chlo.top_k(%p, k = 64) : !m -> (!m, tensor<64x64xi32>)
    stablehlo.return %y : !m
  }
  return %0 : !m
}

// -----

!m = tensor<64x64xf32>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code": "control"
// CHECK: "code": "narrowed"
// CHECK-NOT: "code": "control"
func.func @a_test_for_equality(%x: !m, %w: !m, %limit: tensor<f32>) -> !m {
  %0 = stablehlo.while(%s = %x) : !m
  cond {
    %at = stablehlo.slice %s [0:1, 0:1] : (!m) -> tensor<1x1xf32>
    %e = stablehlo.reshape %at : (tensor<1x1xf32>) -> tensor<f32>
    %go = stablehlo.compare NE, %e, %limit : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %p = stablehlo.dot_general %s, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
    %y = stablehlo.tanh %p : !m
    stablehlo.return %y : !m
  }
  return %0 : !m
}
