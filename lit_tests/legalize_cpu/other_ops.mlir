// RUN: bf16-opt %s --bf16-legalize-cpu='barriers=off' | FileCheck %s
// RUN: bf16-opt %s --bf16-legalize-cpu='barriers=on' | grep stablehlo.divide

// CHECK-LABEL: @a_bf16_collective_moves_integers
// CHECK: (tensor<8xui16>) -> tensor<16xui16>
func.func @a_bf16_collective_moves_integers(%x: tensor<8xbf16>) -> tensor<16xbf16> {
  %0 = "stablehlo.all_gather"(%x) <{all_gather_dim = 0 : i64, replica_groups = dense<[[0, 1]]> : tensor<1x2xi64>}> : (tensor<8xbf16>) -> tensor<16xbf16>
  return %0 : tensor<16xbf16>
}

// CHECK-LABEL: @a_table_of_sines_is_computed_once
// CHECK: stablehlo.sine
// CHECK-NEXT: stablehlo.optimization_barrier
func.func @a_table_of_sines_is_computed_once(%angles: tensor<1024xf32>) -> tensor<64x1024xf32> {
  %0 = stablehlo.sine %angles : tensor<1024xf32>
  %1 = stablehlo.broadcast_in_dim %0, dims = [1] : (tensor<1024xf32>) -> tensor<64x1024xf32>
  return %1 : tensor<64x1024xf32>
}
