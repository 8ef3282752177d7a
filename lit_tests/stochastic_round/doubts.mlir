// RUN: bf16-opt %s --bf16-stochastic-round='rounding=nearest' --split-input-file --report=json | FileCheck %s

!v = tensor<64xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "nearest-state"
func.func @a_step_however_it_is_spelled(%old: !v, %new: !v) -> !v {
  %rate = stablehlo.constant dense<0.001> : !v
  %0 = stablehlo.multiply %rate, %new : !v
  %1 = stablehlo.subtract %0, %old : !v
  %2 = stablehlo.negate %1 : !v
  return %2 : !v
}

// -----

!v = tensor<64xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "not-state"
// CHECK-NOT: "code": "nearest-state"
func.func @a_sign_that_flips_is_no_step(%old: !v, %new: !v) -> !v {
  %rate = stablehlo.constant dense<0.001> : !v
  %0 = stablehlo.multiply %rate, %new : !v
  %1 = stablehlo.negate %old : !v
  %2 = stablehlo.add %0, %1 : !v
  return %2 : !v
}

// -----

!v = tensor<64xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "state-widened"
func.func @state_that_comes_back_as_f32(%old: !v, %new: !v) -> tensor<64xf32> {
  %rate = stablehlo.constant dense<0.001> : !v
  %0 = stablehlo.multiply %rate, %new : !v
  %1 = stablehlo.add %old, %0 : !v
  %2 = stablehlo.convert %1 : (!v) -> tensor<64xf32>
  return %2 : tensor<64xf32>
}

// -----

!v = tensor<64xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "indirect-update"
func.func @an_update_through_a_function(%old: !v, %new: !v) -> !v {
  %rate = stablehlo.constant dense<0.001> : !v
  %0 = stablehlo.multiply %rate, %new : !v
  %1 = stablehlo.add %old, %0 : !v
  %2 = stablehlo.tanh %1 : !v
  return %2 : !v
}

// -----

!v = tensor<64xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "root-of-difference"
func.func @a_variance(%old: !v, %new: !v) -> (!v, !v) {
  %rate = stablehlo.constant dense<0.001> : !v
  %0 = stablehlo.multiply %rate, %new : !v
  %1 = stablehlo.add %old, %0 : !v
  %2 = stablehlo.multiply %1, %1 : !v
  %3 = stablehlo.subtract %1, %2 : !v
  %4 = stablehlo.sqrt %3 : !v
  return %1, %4 : !v, !v
}
