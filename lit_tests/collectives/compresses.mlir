// RUN: bf16-opt %s --bf16-collectives='target=gpu-old' | FileCheck %s

// CHECK-LABEL: @a_sum_is_an_exchange_with_an_f32_addition
// CHECK: "stablehlo.all_to_all"{{.*}} -> tensor<4x16384xui16>
// CHECK: applies stablehlo.add {{.*}} -> tensor<16384xf32>
// CHECK: "stablehlo.all_gather"{{.*}} -> tensor<4x16384xui16>
// CHECK-NOT: all_reduce
func.func @a_sum_is_an_exchange_with_an_f32_addition(%x: tensor<65536xf32>) -> tensor<65536xf32> {
  %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %1 = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %1 : tensor<f32>
  }) : (tensor<65536xf32>) -> tensor<65536xf32>
  return %0 : tensor<65536xf32>
}

// CHECK-LABEL: @a_bf16_sum_of_a_size_that_the_group_does_not_divide
// CHECK: stablehlo.pad
// CHECK: applies stablehlo.add {{.*}} -> tensor<16385xf32>
func.func @a_bf16_sum_of_a_size_that_the_group_does_not_divide(%x: tensor<65537xbf16>) -> tensor<65537xbf16> {
  %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
  ^bb0(%a: tensor<bf16>, %b: tensor<bf16>):
    %1 = stablehlo.add %a, %b : tensor<bf16>
    stablehlo.return %1 : tensor<bf16>
  }) : (tensor<65537xbf16>) -> tensor<65537xbf16>
  return %0 : tensor<65537xbf16>
}

// CHECK-LABEL: @a_matrix_on_its_own_is_not_flattened
// CHECK: "stablehlo.all_to_all"{{.*}} -> tensor<4x64x256xui16>
func.func @a_matrix_on_its_own_is_not_flattened(%x: tensor<256x256xf32>) -> tensor<256x256xf32> {
  %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %1 = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %1 : tensor<f32>
  }) : (tensor<256x256xf32>) -> tensor<256x256xf32>
  return %0 : tensor<256x256xf32>
}

// CHECK-LABEL: @weights_are_cast_before_they_are_gathered
// CHECK: "stablehlo.all_gather"{{.*}}(tensor<64x256xui16>) -> tensor<256x256xui16>
func.func @weights_are_cast_before_they_are_gathered(%w: tensor<64x256xf32>, %x: tensor<256x256xf32>) -> tensor<256x256xf32> {
  %0 = "stablehlo.all_gather"(%w) <{all_gather_dim = 0 : i64, replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> : (tensor<64x256xf32>) -> tensor<256x256xf32>
  %1 = stablehlo.dot_general %x, %0, contracting_dims = [1] x [0] : (tensor<256x256xf32>, tensor<256x256xf32>) -> tensor<256x256xf32>
  return %1 : tensor<256x256xf32>
}
