// RUN: bf16-opt %s --bf16-upcast-softmax-xent='target=tpu' | FileCheck %s --check-prefix=TPU
// RUN: bf16-opt %s --bf16-upcast-softmax-xent='target=gpu' | FileCheck %s --check-prefix=GPU

!x = tensor<2x8x16xbf16>

// Only a GPU's convolution is slower for handing its accumulator to a sum.
// TPU: tensor<1x16x16xbf16>) -> tensor<2x8x16xf32>
// GPU: tensor<1x16x16xbf16>) -> tensor<2x8x16xbf16>
// GPU: applies stablehlo.add {{.*}} -> tensor<2x8xf32>
func.func @main(%x: !x, %w: tensor<1x16x16xbf16>) -> tensor<2x8xbf16> {
  %zero = stablehlo.constant dense<0.0> : tensor<bf16>
  %0 = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f], window = {}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (!x, tensor<1x16x16xbf16>) -> !x
  %1 = stablehlo.reduce(%0 init: %zero) applies stablehlo.add across dimensions = [2] : (!x, tensor<bf16>) -> tensor<2x8xbf16>
  return %1 : tensor<2x8xbf16>
}
