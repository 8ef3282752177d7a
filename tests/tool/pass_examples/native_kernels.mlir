// OPTIONS: instructions=avx512-bf16
// The call reads the transpose where it lies. Its second result is its scratch space.
func.func @main(%x: tensor<512x256xbf16>, %w: tensor<96x256xbf16>) -> tensor<512x96xf32> {
  %0 = stablehlo.transpose %w, dims = [1, 0] : (tensor<96x256xbf16>) -> tensor<256x96xbf16>
  %1 = stablehlo.dot_general %x, %0, contracting_dims = [1] x [0] : (tensor<512x256xbf16>, tensor<256x96xbf16>) -> tensor<512x96xf32>
  return %1 : tensor<512x96xf32>
}
