// RUN: bf16-opt %s --bf16-collectives='target=gpu-old' --split-input-file --report=json | FileCheck %s

// CHECK-LABEL: "decisions"
// CHECK: "code": "too-small"
func.func @a_small_sum(%x: tensor<16xf32>) -> tensor<16xf32> {
  %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %total = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %total : tensor<f32>
  }) : (tensor<16xf32>) -> tensor<16xf32>
  return %0 : tensor<16xf32>
}

// -----

!i = tensor<256x256xi32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "not-f32"
func.func @integers(%x: !i) -> !i {
  %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
  ^bb0(%a: tensor<i32>, %b: tensor<i32>):
    %total = stablehlo.add %a, %b : tensor<i32>
    stablehlo.return %total : tensor<i32>
  }) : (!i) -> !i
  return %0 : !i
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "not-a-sum"
func.func @a_maximum(%x: !m) -> !m {
  %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %total = stablehlo.maximum %a, %b : tensor<f32>
    stablehlo.return %total : tensor<f32>
  }) : (!m) -> !m
  return %0 : !m
}

// -----

// CHECK-LABEL: "decisions"
// CHECK: "code": "dynamic-size"
func.func @a_dynamic_size(%x: tensor<?x256xf32>) -> tensor<?x256xf32> {
  %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %total = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %total : tensor<f32>
  }) : (tensor<?x256xf32>) -> tensor<?x256xf32>
  return %0 : tensor<?x256xf32>
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "irregular-groups"
func.func @unequal_groups(%x: !m) -> !m {
  %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1], [2, -1]]> : tensor<2x2xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %total = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %total : tensor<f32>
  }) : (!m) -> !m
  return %0 : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "state"
func.func @weights_that_are_averaged(%w: !m {tf.aliasing_output = 0 : i32}) -> !m {
  %0 = "stablehlo.all_reduce"(%w) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %total = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %total : tensor<f32>
  }) : (!m) -> !m
  return %0 : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "only-moved"
func.func @data_that_is_only_moved(%x: !m) -> !m {
  %0 = "stablehlo.all_to_all"(%x) <{split_dimension = 0 : i64, concat_dimension = 0 : i64,
    split_count = 4 : i64, replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> : (!m) -> !m
  return %0 : !m
}

// -----

!h = tensor<256x256xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "already-narrow"
func.func @bf16_that_is_moved(%x: !h) -> !h {
  %0 = "stablehlo.all_to_all"(%x) <{split_dimension = 0 : i64, concat_dimension = 0 : i64,
    split_count = 4 : i64, replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> : (!h) -> !h
  return %0 : !h
}

// -----

!h = tensor<256x256xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "summed-in-f32"
func.func @a_bf16_sum_gains_an_f32_addition(%x: !h) -> !h {
  %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
  ^bb0(%a: tensor<bf16>, %b: tensor<bf16>):
    %total = stablehlo.add %a, %b : tensor<bf16>
    stablehlo.return %total : tensor<bf16>
  }) : (!h) -> !h
  return %0 : !h
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "exact-matmul"
func.func @the_result_of_an_exact_matmul(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0], precision = [HIGHEST, HIGHEST] : (!m, !m) -> !m
  %1 = "stablehlo.all_reduce"(%0) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %total = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %total : tensor<f32>
  }) : (!m) -> !m
  return %1 : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "accumulated"
func.func @a_loop_only_accumulates_it(%x: !m, %go: tensor<i1>) -> !m {
  %zero = stablehlo.constant dense<0.0> : !m
  %last = stablehlo.while(%carry = %zero) : !m
  cond {
    stablehlo.return %go : tensor<i1>
  } do {
    %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %total = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %total : tensor<f32>
    }) : (!m) -> !m
    %new = stablehlo.subtract %carry, %0 : !m
    stablehlo.return %new : !m
  }
  return %last : !m
}
