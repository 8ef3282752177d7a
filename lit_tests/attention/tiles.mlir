// RUN: bf16-opt %s --bf16-attention='target=cpu' -o %t.once
// RUN: FileCheck %s < %t.once
// RUN: bf16-opt %t.once --bf16-attention='target=cpu' | diff %t.once -

!x = tensor<2048x64xf32>
!scores = tensor<2048x2048xf32>
!rows = tensor<2048xf32>

// CHECK-LABEL: @a_causal_mask_skips_keys
// CHECK-NOT: 2048x2048
// CHECK: stablehlo.while
// CHECK: stablehlo.case
// CHECK: stablehlo.exponential {{.*}} : tensor<512x512xf32>
// CHECK: stablehlo.exponential {{.*}} : tensor<512x2048xf32>
// CHECK-NOT: 2048x2048
func.func @a_causal_mask_skips_keys(%q: !x, %k: !x, %v: !x) -> !x {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!x, !x) -> !scores
  %i = stablehlo.iota dim = 0 : tensor<2048x2048xi32>
  %j = stablehlo.iota dim = 1 : tensor<2048x2048xi32>
  %seen = stablehlo.compare GE, %i, %j : (tensor<2048x2048xi32>, tensor<2048x2048xi32>) -> tensor<2048x2048xi1>
  %fill = stablehlo.constant dense<-1.0e30> : !scores
  %masked = stablehlo.select %seen, %s, %fill : tensor<2048x2048xi1>, !scores
  %e = stablehlo.exponential %masked : !scores
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> !rows
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (!rows) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !x) -> !x
  return %out : !x
}

// CHECK-LABEL: @a_mask_that_leaves_some_weight_skips_none
// CHECK-NOT: 2048x2048
// CHECK: stablehlo.while
// CHECK-NOT: stablehlo.case
// CHECK: stablehlo.exponential {{.*}} : tensor<512x2048xf32>
// CHECK-NOT: 2048x2048
func.func @a_mask_that_leaves_some_weight_skips_none(%q: !x, %k: !x, %v: !x) -> !x {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %s = stablehlo.dot_general %q, %k, contracting_dims = [1] x [1] : (!x, !x) -> !scores
  %i = stablehlo.iota dim = 0 : tensor<2048x2048xi32>
  %j = stablehlo.iota dim = 1 : tensor<2048x2048xi32>
  %seen = stablehlo.compare GE, %i, %j : (tensor<2048x2048xi32>, tensor<2048x2048xi32>) -> tensor<2048x2048xi1>
  %fill = stablehlo.constant dense<-20.0> : !scores
  %masked = stablehlo.select %seen, %s, %fill : tensor<2048x2048xi1>, !scores
  %e = stablehlo.exponential %masked : !scores
  %sum = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (!scores, tensor<f32>) -> !rows
  %sums = stablehlo.broadcast_in_dim %sum, dims = [0] : (!rows) -> !scores
  %p = stablehlo.divide %e, %sums : !scores
  %out = stablehlo.dot_general %p, %v, contracting_dims = [1] x [0] : (!scores, !x) -> !x
  return %out : !x
}
