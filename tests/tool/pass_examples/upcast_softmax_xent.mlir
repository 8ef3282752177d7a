// A bf16 logsumexp is widened once at its input, and rounded once at its output.
func.func @main(%x: tensor<8x1024xbf16>) -> tensor<8xbf16> {
  %zero = stablehlo.constant dense<0.0> : tensor<bf16>
  %0 = stablehlo.exponential %x : tensor<8x1024xbf16>
  %1 = stablehlo.reduce(%0 init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<8x1024xbf16>, tensor<bf16>) -> tensor<8xbf16>
  %2 = stablehlo.log %1 : tensor<8xbf16>
  return %2 : tensor<8xbf16>
}
