// RUN: bf16-opt %s --bf16-pipeline='matmul=all' --split-input-file --report=json | FileCheck %s

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "ranking"
func.func @the_wire(%x: !m) -> tensor<256x1xi32> {
  %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %total = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %total : tensor<f32>
  }) : (!m) -> !m
  %best, %at = chlo.top_k(%0, k = 1) : !m -> (tensor<256x1xf32>, tensor<256x1xi32>)
  return %at : tensor<256x1xi32>
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "narrowed"
func.func @an_accumulator_is_enough(%x: !m, %w: !m) -> tensor<256x1xi32> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %best, %at = chlo.top_k(%0, k = 1) : !m -> (tensor<256x1xf32>, tensor<256x1xi32>)
  return %at : tensor<256x1xi32>
}

// -----

!h = tensor<64x64xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "ranking"
func.func @a_16_bit_ranking(%x: !h, %w: !h) -> tensor<64x1xi32> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!h, !h) -> !h
  %best, %at = chlo.top_k(%0, k = 1) : !h -> (tensor<64x1xbf16>, tensor<64x1xi32>)
  return %at : tensor<64x1xi32>
}

// -----

!h = tensor<64x64xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "threshold"
func.func @a_threshold(%x: !h, %w: !h) -> tensor<64x64xi1> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!h, !h) -> !h
  %c = stablehlo.constant dense<0.5> : !h
  %1 = stablehlo.compare GT, %0, %c : (!h, !h) -> tensor<64x64xi1>
  return %1 : tensor<64x64xi1>
}

// -----

!h = tensor<64x64xbf16>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code": "threshold"
// CHECK: "code": "already-narrow"
// CHECK-NOT: "code": "threshold"
func.func @a_sign_test(%x: !h, %w: !h) -> tensor<64x64xi1> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!h, !h) -> !h
  %c = stablehlo.constant dense<0.0> : !h
  %1 = stablehlo.compare GT, %0, %c : (!h, !h) -> tensor<64x64xi1>
  return %1 : tensor<64x64xi1>
}
