// The donated argument and its result become bf16. The update is still computed in f32.
func.func @main(%w: tensor<1024xf32> {tf.aliasing_output = 0 : i32}, %step: tensor<1024xf32>) -> tensor<1024xf32> {
  %0 = stablehlo.subtract %w, %step : tensor<1024xf32>
  return %0 : tensor<1024xf32>
}
