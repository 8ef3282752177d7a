// RUN: bf16-opt %s -o %t.before
// RUN: bf16-opt %s --bf16-upcast-softmax-xent -o %t.after
// RUN: diff %t.before %t.after

!m = tensor<64x64xbf16>

func.func @plain_elementwise_code(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.tanh %0 : !m
  %2 = stablehlo.add %x, %1 : !m
  return %2 : !m
}

func.func @a_sigmoid_in_both_of_its_forms(%x: !m, %positive: tensor<64x64xi1>) -> (!m, !m) {
  %one = stablehlo.constant dense<1.0> : !m
  %e = stablehlo.exponential %x : !m
  %below = stablehlo.add %one, %e : !m
  %above = stablehlo.select %positive, %one, %e : tensor<64x64xi1>, !m
  %0 = stablehlo.divide %one, %below : !m
  %1 = stablehlo.divide %above, %below : !m
  return %0, %1 : !m, !m
}

func.func @keep_f32_leaves_its_region_as_written(%x: !m) -> !m {
  %0 = stablehlo.log %x : !m loc("jit(f)/keep_f32/log")
  return %0 : !m
}

func.func @f32_code(%x: tensor<64xf32>) -> tensor<64xf32> {
  %0 = stablehlo.log %x : tensor<64xf32>
  return %0 : tensor<64xf32>
}
