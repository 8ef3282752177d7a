// RUN: bf16-opt %s --bf16-attention='target=tpu attention=fused' -o %t.once
// RUN: FileCheck %s < %t.once
// RUN: bf16-opt %s --bf16-attention='target=tpu' | FileCheck %s --check-prefix=PORTABLE

// PORTABLE-NOT: custom_call

!x = tensor<512x64xbf16>
!scores = tensor<512x512xf32>
!weights = tensor<512x512xbf16>
!rows = tensor<512xf32>
!at = tensor<512x512xi32>
!mask = tensor<512x512xi1>

// CHECK-LABEL: @causal_attention
// CHECK-NOT: 512x512
// CHECK: stablehlo.custom_call @tpu_custom_call
// CHECK-NOT: 512x512
func.func @causal_attention(%q: !x, %k: !x, %v: !x) -> !x {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!x, !x) -> !scores
  %i = stablehlo.iota dim = 0 : !at
  %j = stablehlo.iota dim = 1 : !at
  %seen = stablehlo.compare GE, %i, %j : (!at, !at) -> !mask
  %fill = stablehlo.constant dense<-1.0e30> : !scores
  %masked = stablehlo.select %seen, %s, %fill : !mask, !scores
  %e = stablehlo.exponential %masked : !scores
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> !rows
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (!rows) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %half = stablehlo.convert %p : (!scores) -> !weights
  %out = stablehlo.dot_general %half, %v, contracting_dims = [1] x [0] : (!weights, !x) -> !x
  return %out : !x
}

// It is not the causal mask, so the kernel gets it as a bias.
// CHECK-LABEL: @a_query_does_not_see_itself
// CHECK: stablehlo.custom_call @tpu_custom_call{{.*}}tensor<1x1x512x512xbf16>
func.func @a_query_does_not_see_itself(%q: !x, %k: !x, %v: !x) -> !x {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!x, !x) -> !scores
  %i = stablehlo.iota dim = 0 : !at
  %j = stablehlo.iota dim = 1 : !at
  %seen = stablehlo.compare GT, %i, %j : (!at, !at) -> !mask
  %fill = stablehlo.constant dense<-1.0e30> : !scores
  %masked = stablehlo.select %seen, %s, %fill : !mask, !scores
  %e = stablehlo.exponential %masked : !scores
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> !rows
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (!rows) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %half = stablehlo.convert %p : (!scores) -> !weights
  %out = stablehlo.dot_general %half, %v, contracting_dims = [1] x [0] : (!weights, !x) -> !x
  return %out : !x
}

// CHECK-LABEL: @padding_becomes_segments
// CHECK-NOT: 512x512xf32
// CHECK: stablehlo.custom_call @tpu_custom_call
// CHECK-NOT: 512x512xf32
func.func @padding_becomes_segments(%q: !x, %k: !x, %v: !x, %tokens: tensor<512xi1>) -> !x {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!x, !x) -> !scores
  %seen = stablehlo.broadcast_in_dim %tokens, dims = [1] : (tensor<512xi1>) -> !mask
  %fill = stablehlo.constant dense<-1.0e30> : !scores
  %masked = stablehlo.select %seen, %s, %fill : !mask, !scores
  %e = stablehlo.exponential %masked : !scores
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> !rows
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (!rows) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %half = stablehlo.convert %p : (!scores) -> !weights
  %out = stablehlo.dot_general %half, %v, contracting_dims = [1] x [0] : (!weights, !x) -> !x
  return %out : !x
}

// CHECK-LABEL: @a_fill_of_zero_hides_nothing
// CHECK-NOT: custom_call
// CHECK: stablehlo.exponential
func.func @a_fill_of_zero_hides_nothing(%q: !x, %k: !x, %v: !x, %tokens: tensor<512xi1>) -> !x {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!x, !x) -> !scores
  %seen = stablehlo.broadcast_in_dim %tokens, dims = [1] : (tensor<512xi1>) -> !mask
  %fill = stablehlo.constant dense<0.0> : !scores
  %masked = stablehlo.select %seen, %s, %fill : !mask, !scores
  %e = stablehlo.exponential %masked : !scores
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> !rows
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (!rows) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %half = stablehlo.convert %p : (!scores) -> !weights
  %out = stablehlo.dot_general %half, %v, contracting_dims = [1] x [0] : (!weights, !x) -> !x
  return %out : !x
}
