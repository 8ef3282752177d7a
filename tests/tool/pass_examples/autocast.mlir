// OPTIONS: matmul=all
// The first product is narrowed. The second is an angle, which bf16 cannot hold, so it stays in
// f32, and gets `HIGHEST` precision so that a GPU or TPU does not round it either.
func.func @main(%x: tensor<8x64xf32>, %w: tensor<64x64xf32>, %f: tensor<64x4xf32>) -> (tensor<8x64xf32>, tensor<8x4xf32>) {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<8x64xf32>, tensor<64x64xf32>) -> tensor<8x64xf32>
  %1 = stablehlo.dot_general %x, %f, contracting_dims = [1] x [0] : (tensor<8x64xf32>, tensor<64x4xf32>) -> tensor<8x4xf32>
  %2 = stablehlo.cosine %1 : tensor<8x4xf32>
  return %0, %2 : tensor<8x64xf32>, tensor<8x4xf32>
}
