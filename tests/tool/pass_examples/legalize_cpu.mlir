// OPTIONS: barriers=on
// A weight gradient becomes a plain matrix product, with barriers to keep it so: before jaxlib
// 0.12.1, other forms are slow or fail as they run. With `target=cpu`, the rounded operands are
// widened instead.
func.func @main(%x: tensor<64x32xbf16>, %g: tensor<64x48xbf16>) -> tensor<32x48xf32> {
  %0 = stablehlo.dot_general %x, %g, contracting_dims = [0] x [0] : (tensor<64x32xbf16>, tensor<64x48xbf16>) -> tensor<32x48xf32>
  return %0 : tensor<32x48xf32>
}
