// RUN: bf16-opt %s -o %t.before
// RUN: bf16-opt %s --bf16-stochastic-round -o %t.after
// RUN: diff %t.before %t.after
// RUN: bf16-opt %s --bf16-stochastic-round='rounding=stochastic' | FileCheck %s

!v = tensor<64xbf16>

func.func @a_residual_block(%x: !v) -> !v {
  %0 = stablehlo.tanh %x : !v
  %1 = stablehlo.add %x, %0 : !v
  return %1 : !v
}

func.func @a_cache_that_is_only_written(%cache: !v {tf.aliasing_output = 0 : i32}, %new: tensor<1xbf16>, %at: tensor<i32>) -> !v {
  %0 = stablehlo.dynamic_update_slice %cache, %new, %at : (!v, tensor<1xbf16>, tensor<i32>) -> !v
  return %0 : !v
}

// CHECK-LABEL: @a_cast_unless_the_policy_rounds_them_all(
// CHECK: (tensor<64xui16>) -> tensor<64xbf16>
func.func @a_cast_unless_the_policy_rounds_them_all(%x: tensor<64xf32>) -> !v {
  %0 = stablehlo.convert %x : (tensor<64xf32>) -> !v
  return %0 : !v
}
