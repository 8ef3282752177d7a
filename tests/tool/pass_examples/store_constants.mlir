// The weights are held in bf16, and widened where they are read.
// OPTIONS: min_bytes=16
func.func @main(%x: tensor<8x2xf32>) -> tensor<8x2xf32> {
  %w = stablehlo.constant dense<[[0.3, -1.1], [0.7, 0.2]]> : tensor<2x2xf32>
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<8x2xf32>, tensor<2x2xf32>) -> tensor<8x2xf32>
  return %0 : tensor<8x2xf32>
}
