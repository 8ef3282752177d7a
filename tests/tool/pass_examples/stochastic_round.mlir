// The first argument takes a small step, so it is state. The entry point gets a last argument for
// the key; pass a different one in each call.
func.func @main(%w: tensor<1024xbf16>, %g: tensor<1024xbf16>) -> tensor<1024xbf16> {
  %rate = stablehlo.constant dense<0.0009765625> : tensor<1024xbf16>
  %0 = stablehlo.multiply %rate, %g : tensor<1024xbf16>
  %1 = stablehlo.subtract %w, %0 : tensor<1024xbf16>
  return %1 : tensor<1024xbf16>
}
