// RUN: bf16-opt %s --bf16-attention='target=cpu' --split-input-file --report=json | FileCheck %s

!x = tensor<2048x64xf32>
!scores = tensor<2048x2048xf32>
!rows = tensor<2048xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "attention-returned"
func.func @weights_that_are_returned(%q: !x, %k: !x, %v: !x) -> (!x, !scores) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!x, !x) -> !scores
  %e = stablehlo.exponential %s : !scores
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> !rows
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (!rows) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !x) -> !x
  return %out, %p : !x, !scores
}

// -----

!x = tensor<512x64xf32>
!scores = tensor<512x512xf32>
!rows = tensor<512xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "attention-short"
func.func @a_short_sequence(%q: !x, %k: !x, %v: !x) -> !x {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!x, !x) -> !scores
  %e = stablehlo.exponential %s : !scores
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> !rows
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (!rows) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !x) -> !x
  return %out : !x
}

// -----

!x = tensor<4096x64xf32>
!scores = tensor<4096x4096xf32>
!rows = tensor<4096xf32>

sdy.mesh @mesh = <["d"=2]>

// CHECK-LABEL: "decisions"
// CHECK: "code": "attention-sharded"
func.func @a_sharded_sequence(%q: !x {sdy.sharding = #sdy.sharding<@mesh, [{"d"}, {}]>}, %k: !x, %v: !x) -> !x {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!x, !x) -> !scores
  %e = stablehlo.exponential %s : !scores
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> !rows
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (!rows) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !x) -> !x
  return %out : !x
}

// -----

!x = tensor<2048x64xf32>
!scores = tensor<2048x2048xf32>
!fewer = tensor<2047x2048xf32>
!rows = tensor<2048xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "attention-whole"
func.func @a_slice_that_shortens_the_queries(%q: !x, %k: !x, %v: !x) -> tensor<2047x64xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!x, !x) -> !scores
  %e = stablehlo.exponential %s : !scores
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> !rows
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (!rows) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %first = stablehlo.slice %p [0:2047, 0:2048] : (!scores) -> !fewer
  %out = stablehlo.dot_general %first, %v, contracting_dims = [1] x [0] : (!fewer, !x) -> tensor<2047x64xf32>
  return %out : tensor<2047x64xf32>
}
