// The options are the fields of `Policy`, with `target`, `state` and `seed`. Here the product is
// large enough to gain on a GPU, and its result is left in f32.
func.func @main(%x: tensor<1024x1024xf32>, %w: tensor<1024x1024xf32>) -> tensor<1024x1024xf32> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<1024x1024xf32>, tensor<1024x1024xf32>) -> tensor<1024x1024xf32>
  %1 = stablehlo.tanh %0 : tensor<1024x1024xf32>
  return %1 : tensor<1024x1024xf32>
}
