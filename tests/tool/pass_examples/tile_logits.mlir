// OPTIONS: target=cpu
// The 4,096 × 4,096 logits are only summed, so a loop computes 256 rows of them at a time.
func.func @main(%x: tensor<4096x8xf32>, %w: tensor<8x4096xf32>) -> tensor<4096xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<4096x8xf32>, tensor<8x4096xf32>) -> tensor<4096x4096xf32>
  %1 = stablehlo.exponential %0 : tensor<4096x4096xf32>
  %2 = stablehlo.reduce(%1 init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<4096x4096xf32>, tensor<f32>) -> tensor<4096xf32>
  return %2 : tensor<4096xf32>
}
