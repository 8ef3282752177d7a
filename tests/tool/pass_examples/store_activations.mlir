// OPTIONS: target=tpu
// `--bf16-autocast='memory=false'` has marked the products that it narrowed. The second is the
// first's transpose, so the two belong to a gradient, and the first result is stored in bf16.
func.func @main(%x: tensor<256x256xbf16>, %w: tensor<256x256xbf16>) -> tensor<256x256xf32> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] {bf16lower.narrowed = true} : (tensor<256x256xbf16>, tensor<256x256xbf16>) -> tensor<256x256xf32>
  %1 = stablehlo.tanh %0 : tensor<256x256xf32>
  %2 = stablehlo.convert %1 : (tensor<256x256xf32>) -> tensor<256x256xbf16>
  %3 = stablehlo.dot_general %x, %2, contracting_dims = [0] x [0] {bf16lower.narrowed = true} : (tensor<256x256xbf16>, tensor<256x256xbf16>) -> tensor<256x256xf32>
  return %3 : tensor<256x256xf32>
}
