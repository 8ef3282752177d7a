// OPTIONS: target=cpu memory-budget=min
// A CPU would cast all the weights first. Now each cast waits for the product before it.
func.func @main(%x: tensor<8x256xbf16>, %u: tensor<256x256xf32>, %v: tensor<256x256xf32>, %w: tensor<256x256xf32>) -> tensor<8x256xbf16> {
  %0 = stablehlo.convert %u : (tensor<256x256xf32>) -> tensor<256x256xbf16>
  %1 = stablehlo.convert %v : (tensor<256x256xf32>) -> tensor<256x256xbf16>
  %2 = stablehlo.convert %w : (tensor<256x256xf32>) -> tensor<256x256xbf16>
  %3 = stablehlo.dot %x, %0 : (tensor<8x256xbf16>, tensor<256x256xbf16>) -> tensor<8x256xbf16>
  %4 = stablehlo.dot %3, %1 : (tensor<8x256xbf16>, tensor<256x256xbf16>) -> tensor<8x256xbf16>
  %5 = stablehlo.dot %4, %2 : (tensor<8x256xbf16>, tensor<256x256xbf16>) -> tensor<8x256xbf16>
  return %5 : tensor<8x256xbf16>
}
