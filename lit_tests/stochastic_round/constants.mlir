// RUN: bf16-opt %s --bf16-stochastic-round --split-input-file --report=json | FileCheck %s
// RUN: bf16-opt %s --bf16-stochastic-round --split-input-file | FileCheck %s --check-prefix=IR

!v = tensor<64xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "constant-rounded"
// IR-LABEL: @a_rate_beside_its_complement_stays_as_written
// IR: stablehlo.constant dense<9.882810e-01>
// IR-NOT: dense<0.9899
func.func @a_rate_beside_its_complement_stays_as_written(%old: !v, %new: !v) -> !v {
  %a = stablehlo.constant dense<0.99> : !v
  %b = stablehlo.constant dense<0.01> : !v
  %0 = stablehlo.multiply %a, %old : !v
  %1 = stablehlo.multiply %b, %new : !v
  %2 = stablehlo.add %0, %1 : !v
  return %2 : !v
}

// -----

!v = tensor<64xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "constant-rounded"
func.func @a_rate_on_its_own(%old: !v, %new: !v) -> !v {
  %a = stablehlo.constant dense<0.98> : !v
  %b = stablehlo.constant dense<0.2> : !v
  %0 = stablehlo.multiply %a, %old : !v
  %1 = stablehlo.multiply %b, %new : !v
  %2 = stablehlo.add %0, %1 : !v
  return %2 : !v
}

// -----

!v = tensor<64xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "decay-of-one"
func.func @a_rate_of_one(%old: !v, %new: !v) -> !v {
  %a = stablehlo.constant dense<1.0> : !v
  %b = stablehlo.constant dense<0.125> : !v
  %0 = stablehlo.multiply %a, %old : !v
  %1 = stablehlo.multiply %b, %new : !v
  %2 = stablehlo.add %0, %1 : !v
  return %2 : !v
}

// -----

!v = tensor<64xbf16>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code": "constant-rounded"
// CHECK: "code": "state"
func.func @an_exact_rate(%old: !v, %new: !v) -> !v {
  %a = stablehlo.constant dense<0.875> : !v
  %b = stablehlo.constant dense<0.125> : !v
  %0 = stablehlo.multiply %a, %old : !v
  %1 = stablehlo.multiply %b, %new : !v
  %2 = stablehlo.add %0, %1 : !v
  return %2 : !v
}
