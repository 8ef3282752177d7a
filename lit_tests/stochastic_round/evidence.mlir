// RUN: bf16-opt %s --bf16-stochastic-round --split-input-file | FileCheck %s

!v = tensor<64xbf16>

// CHECK-LABEL: @its_own_gradient_is_added
// CHECK: call @bf16lower_rounded_bits
func.func @its_own_gradient_is_added(%w: !v) -> !v {
  %0 = stablehlo.sine %w : !v
  %g = stablehlo.negate %0 : !v loc("jit(f)/transpose(jvp())/neg")
  %new = stablehlo.subtract %w, %g : !v
  return %new : !v
}

// -----

!v = tensor<64xbf16>

// CHECK-LABEL: @another_arrays_gradient_is_added
// CHECK-NOT: ui32
func.func @another_arrays_gradient_is_added(%w: !v, %x: !v) -> !v {
  %0 = stablehlo.sine %x : !v
  %g = stablehlo.negate %0 : !v loc("jit(f)/transpose(jvp())/neg")
  %new = stablehlo.subtract %w, %g : !v
  return %new : !v
}

// -----

!v = tensor<64xbf16>

// CHECK-LABEL: @a_leaky_relu_is_no_small_step
// CHECK-NOT: ui32
func.func @a_leaky_relu_is_no_small_step(%x: !v, %y: !v) -> !v {
  %slope = stablehlo.constant dense<1.0e-2> : !v
  %0 = stablehlo.multiply %slope, %y : !v
  %1 = stablehlo.maximum %y, %0 : !v
  %new = stablehlo.add %x, %1 : !v
  return %new : !v
}

// -----

!v = tensor<64xbf16>

// CHECK-LABEL: @a_shift_that_is_then_rescaled
// CHECK-NOT: ui32
func.func @a_shift_that_is_then_rescaled(%x: !v) -> !v {
  %mean = stablehlo.constant dense<1.0e-2> : !v
  %deviation = stablehlo.constant dense<0.3> : !v
  %0 = stablehlo.subtract %x, %mean : !v
  %1 = stablehlo.divide %0, %deviation : !v
  return %1 : !v
}
