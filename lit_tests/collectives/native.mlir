// RUN: bf16-opt %s --bf16-collectives='target=gpu' --split-input-file | FileCheck %s
// RUN: bf16-opt %s --bf16-collectives='target=gpu' --split-input-file --report=json | FileCheck %s --check-prefix=WHY
// RUN: bf16-opt %s --bf16-collectives='target=tpu' --split-input-file | FileCheck %s --check-prefix=TPU

// A TPU exchanges them, as floats.
// TPU-NOT: ui16
// TPU: "stablehlo.all_to_all"{{.*}}xbf16>
// TPU-NOT: ui16

// WHY-LABEL: "decisions"
// WHY: 8 devices add it in bf16, which errs by at most 3.1%
// CHECK-LABEL: @eight_devices_use_their_own_all_reduce
// CHECK-NOT: all_to_all
// CHECK: "stablehlo.all_reduce"
// CHECK: (tensor<512x512xbf16>) -> tensor<512x512xbf16>
func.func @eight_devices_use_their_own_all_reduce(%x: tensor<512x512xf32>) -> tensor<512x512xf32> {
  %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3, 4, 5, 6, 7]]> : tensor<1x8xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %total = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %total : tensor<f32>
  }) : (tensor<512x512xf32>) -> tensor<512x512xf32>
  return %0 : tensor<512x512xf32>
}

// -----

// WHY-LABEL: "decisions"
// WHY: 4 devices add it in bf16, which errs by at most 1.6%
// CHECK-LABEL: @a_reduce_scatter_stays_one
// CHECK: "stablehlo.reduce_scatter"{{.*}}scatter_dimension = 1
// CHECK: (tensor<512x512xbf16>) -> tensor<512x128xbf16>
func.func @a_reduce_scatter_stays_one(%x: tensor<512x512xf32>) -> tensor<512x128xf32> {
  %0 = "stablehlo.reduce_scatter"(%x) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>, scatter_dimension = 1 : i64}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %total = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %total : tensor<f32>
  }) : (tensor<512x512xf32>) -> tensor<512x128xf32>
  return %0 : tensor<512x128xf32>
}

// -----

// WHY-LABEL: "decisions"
// WHY: "code": "already-narrow"
// CHECK-LABEL: @a_bf16_sum_stays_as_written
// CHECK-NOT: bf16lower.wire
// CHECK: return %0
func.func @a_bf16_sum_stays_as_written(%x: tensor<512x512xbf16>) -> tensor<512x512xbf16> {
  %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3, 4, 5, 6, 7]]> : tensor<1x8xi64>}> ({
  ^bb0(%a: tensor<bf16>, %b: tensor<bf16>):
    %total = stablehlo.add %a, %b : tensor<bf16>
    stablehlo.return %total : tensor<bf16>
  }) : (tensor<512x512xbf16>) -> tensor<512x512xbf16>
  return %0 : tensor<512x512xbf16>
}

// -----

// WHY-LABEL: "decisions"
// WHY: added in f32
// CHECK-LABEL: @sixteen_devices_add_in_f32
// CHECK: "stablehlo.all_to_all"
// CHECK-NOT: stablehlo.all_reduce
func.func @sixteen_devices_add_in_f32(%x: tensor<512x512xf32>) -> tensor<512x512xf32> {
  %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]]> : tensor<1x16xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %total = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %total : tensor<f32>
  }) : (tensor<512x512xf32>) -> tensor<512x512xf32>
  return %0 : tensor<512x512xf32>
}

// -----

!m = tensor<512x512xf32>
sdy.mesh @mesh = <["a"=2, "b"=4]>

// CHECK-LABEL: @a_total_is_scattered_and_then_added_among_its_copies
// CHECK: "stablehlo.reduce_scatter"{{.*}}[0, 4], [1, 5], [2, 6], [3, 7]
// CHECK: "stablehlo.all_reduce"{{.*}}[0, 1, 2, 3], [4, 5, 6, 7]
// CHECK: (tensor<256x512xbf16>) -> tensor<256x512xbf16>
func.func @a_total_is_scattered_and_then_added_among_its_copies(%x: tensor<4096x512xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a", "b"}, {}]>}) -> (!m {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}]>}) {
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0]
    : (tensor<4096x512xf32>, tensor<4096x512xf32>) -> !m
  return %0 : !m
}

// -----

// CHECK-LABEL: @a_small_sum_is_added_in_f32
// CHECK: "stablehlo.all_to_all"
// CHECK-NOT: stablehlo.all_reduce
func.func @a_small_sum_is_added_in_f32(%x: tensor<256x256xf32>) -> tensor<256x256xf32> {
  %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3, 4, 5, 6, 7]]> : tensor<1x8xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %total = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %total : tensor<f32>
  }) : (tensor<256x256xf32>) -> tensor<256x256xf32>
  return %0 : tensor<256x256xf32>
}

// -----

!small = tensor<256x256xf32>
!large = tensor<512x512xf32>

// CHECK-LABEL: @a_small_sum_joins_a_large_one
// CHECK-NOT: all_to_all
// CHECK: (tensor<256x256xbf16>) -> tensor<256x256xbf16>
// CHECK-NOT: all_to_all
func.func @a_small_sum_joins_a_large_one(%x: !small, %y: !large) -> (!small, !large) {
  %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3, 4, 5, 6, 7]]> : tensor<1x8xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %total = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %total : tensor<f32>
  }) : (!small) -> !small
  %1 = "stablehlo.all_reduce"(%y) <{replica_groups = dense<[[0, 1, 2, 3, 4, 5, 6, 7]]> : tensor<1x8xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %total = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %total : tensor<f32>
  }) : (!large) -> !large
  return %0, %1 : !small, !large
}
