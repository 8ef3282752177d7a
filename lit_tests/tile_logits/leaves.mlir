// RUN: bf16-opt %s --bf16-tile-logits='target=cpu' --split-input-file --report=json | FileCheck %s

// CHECK-LABEL: "decisions"
// CHECK: "code": "logits-whole"
func.func @an_op_that_cannot_be_split(%x: tensor<4096x8xf32>, %w: tensor<8x4096xf32>) -> (tensor<4096xf32>, tensor<4096x4096xf32>) {
  %0 = stablehlo.dot %x, %w : (tensor<4096x8xf32>, tensor<8x4096xf32>) -> tensor<4096x4096xf32>
  %1 = stablehlo.exponential %0 : tensor<4096x4096xf32>
  %2 = stablehlo.reverse %1, dims = [0] : tensor<4096x4096xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %3 = stablehlo.reduce(%1 init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<4096x4096xf32>, tensor<f32>) -> tensor<4096xf32>
  return %3, %2 : tensor<4096xf32>, tensor<4096x4096xf32>
}

// -----

sdy.mesh @mesh = <["d"=4]>

// CHECK-LABEL: "decisions"
// CHECK: "code": "logits-sharded"
func.func @logits_sharded_by_class(%x: tensor<4096x8xf32>, %w: tensor<8x4096xf32> {sdy.sharding = #sdy.sharding<@mesh, [{}, {"d"}]>}) -> tensor<4096xf32> {
  %0 = stablehlo.dot %x, %w : (tensor<4096x8xf32>, tensor<8x4096xf32>) -> tensor<4096x4096xf32>
  %1 = stablehlo.exponential %0 : tensor<4096x4096xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %3 = stablehlo.reduce(%1 init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<4096x4096xf32>, tensor<f32>) -> tensor<4096xf32>
  return %3 : tensor<4096xf32>
}
