// RUN: bf16-opt %s --bf16-collectives='target=gpu-old' --split-input-file --report=json | FileCheck %s
// RUN: bf16-opt %s --bf16-collectives='target=gpu-old' --split-input-file | FileCheck %s --check-prefix=IR

!m = tensor<256x256xf32>
sdy.mesh @mesh = <["d"=4]>

// CHECK-LABEL: "decisions"
// CHECK: "code": "sent-narrow"
// IR-LABEL: @a_weight_gradient_is_summed_over_the_batch
// IR: sdy.manual_computation
// IR: stablehlo.dot_general {{.*}} (tensor<64x256xf32>, tensor<64x256xf32>)
// IR: stablehlo.all_to_all{{.*}}ui16>
func.func @a_weight_gradient_is_summed_over_the_batch(%x: !m {sdy.sharding = #sdy.sharding<@mesh, [{"d"}, {}]>}, %g: !m {sdy.sharding = #sdy.sharding<@mesh, [{"d"}, {}]>}) -> !m {
  %grad = stablehlo.dot_general %x, %g, contracting_dims = [0] x [0] : (!m, !m) -> !m
  return %grad : !m
}

// -----

!m = tensor<256x256xf32>
sdy.mesh @mesh = <["d"=4]>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code"
func.func @nothing_is_sent_along_the_batch(%x: !m {sdy.sharding = #sdy.sharding<@mesh, [{"d"}, {}]>}, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %0 : !m
}

// -----

!m = tensor<256x256xf32>
sdy.mesh @mesh = <["d"=4]>

// CHECK-LABEL: "decisions"
// CHECK: "code": "exponential"
func.func @sharded_scores_stay_exact(%x: !m {sdy.sharding = #sdy.sharding<@mesh, [{}, {"d"}]>}, %w: !m {sdy.sharding = #sdy.sharding<@mesh, [{"d"}, {}]>}) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.exponential %0 : !m
  return %1 : !m
}

// -----

!m = tensor<256x256xf32>
sdy.mesh @mesh = <["d"=4]>

// CHECK-LABEL: "decisions"
// CHECK: "code": "only-xla"
func.func @uneven_shards_are_left_to_xla(%x: tensor<254x256xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"d"}, {}]>}) -> !m {
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0]
    : (tensor<254x256xf32>, tensor<254x256xf32>) -> !m
  return %0 : !m
}

// -----

!m = tensor<256x256xf32>
sdy.mesh @mesh = <["d"=4]>

// CHECK-LABEL: "decisions"
// CHECK: "code": "small-operands-move"
func.func @only_a_small_operand_moves(%x: !m {sdy.sharding = #sdy.sharding<@mesh, [{"d"}, {}]>}, %w: tensor<256x4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"d"}, {}]>}) -> tensor<256x4xf32> {
  %0 = stablehlo.dot %x, %w : (!m, tensor<256x4xf32>) -> tensor<256x4xf32>
  return %0 : tensor<256x4xf32>
}

// -----

!whole = tensor<512x256xf32>
!part = tensor<256x256xf32>
!shard = tensor<256x128xf32>
sdy.mesh @mesh = <["d"=2, "t"=2]>

// CHECK-LABEL: "decisions"
// CHECK: "code": "uneven-shards"
func.func @a_sum_that_is_scattered_where_an_automatic_axis_splits_it(%whole: !whole) -> !part {
  %1 = sdy.manual_computation(%whole) in_shardings=[<@mesh, [{"d"}, {"t"}]>] out_shardings=[<@mesh, [{}, {"d", "t"}]>] manual_axes={"d"} (%x: !part) {
    %0 = "stablehlo.reduce_scatter"(%x) <{scatter_dimension = 1 : i64, replica_groups = dense<[[0, 2], [1, 3]]> : tensor<2x2xi64>, channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>, use_global_device_ids}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %total = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %total : tensor<f32>
    }) : (!part) -> !shard
    sdy.return %0 : !shard
  } : (!whole) -> !part
  return %1 : !part
}

// -----

!m = tensor<256x256xf32>
sdy.mesh @mesh = <["d"=4]>

// Shardy refuses a group whose members have different shapes.
// CHECK-LABEL: "decisions"
// CHECK: "code": "propagation-failed"
// IR-LABEL: @shardy_fails
// IR-NOT: 16>
func.func @shardy_fails(%x: !m {sdy.sharding = #sdy.sharding<@mesh, [{"d"}, {}]>}, %y: tensor<8xf32>) -> !m {
  sdy.sharding_group %x group_id=0 : !m
  sdy.sharding_group %y group_id=0 : tensor<8xf32>
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0] : (!m, !m) -> !m
  return %0 : !m
}
