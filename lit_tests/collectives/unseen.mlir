// RUN: bf16-opt %s --bf16-pipeline --split-input-file | FileCheck %s

!m = tensor<256x256xf32>

// CHECK-LABEL: @gspmd_adds_the_parts_in_f32
// CHECK: stablehlo.dot_general {{.*}}xbf16>) -> tensor<256x256xf32>
// CHECK: stablehlo.dot_general
module attributes {mhlo.num_partitions = 4 : i32} {
  func.func @gspmd_adds_the_parts_in_f32(%x: !m {mhlo.sharding = "{devices=[4,1]<=[4]}"}, %w: !m) -> !m {
    %0 = stablehlo.dot_general %x, %x, contracting_dims = [0] x [0] : (!m, !m) -> !m
    %1 = stablehlo.dot_general %0, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
    return %1 : !m
  }
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: @an_asynchronous_sum_is_left_alone
// CHECK-NOT: 16>
// CHECK: stablehlo.async_done
module attributes {mhlo.num_replicas = 2 : i32} {
  func.func @an_asynchronous_sum_is_left_alone(%x: !m) -> !m {
    %0 = "stablehlo.async_start"(%x) ({
    ^bb0(%y: !m):
      %1 = "stablehlo.all_reduce"(%y) <{replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> ({
      ^bb0(%a: tensor<f32>, %b: tensor<f32>):
        %2 = stablehlo.add %a, %b : tensor<f32>
        stablehlo.return %2 : tensor<f32>
      }) : (!m) -> !m
      stablehlo.return %1 : !m
    }) : (!m) -> !stablehlo.future<!m>
    %3 = "stablehlo.async_done"(%0) : (!stablehlo.future<!m>) -> !m
    return %3 : !m
  }
}
