// RUN: bf16-opt %s --bf16-fit-memory='target=cpu memory-budget=min' --split-input-file | FileCheck %s

!x = tensor<1024x16xf32>
!w = tensor<16x16xf32>

// CHECK-LABEL: @callbacks_run_once
// CHECK-COUNT-6: stablehlo.custom_call
// CHECK-NOT: stablehlo.custom_call
func.func @callbacks_run_once(%x0: !x, %w: !w) -> !x {
  %y0 = stablehlo.dot %x0, %w : (!x, !w) -> !x
  %x1 = stablehlo.custom_call @host(%y0) : (!x) -> !x
  %y1 = stablehlo.dot %x1, %w : (!x, !w) -> !x
  %x2 = stablehlo.custom_call @host(%y1) : (!x) -> !x
  %y2 = stablehlo.dot %x2, %w : (!x, !w) -> !x
  %x3 = stablehlo.custom_call @host(%y2) : (!x) -> !x
  %y3 = stablehlo.dot %x3, %w : (!x, !w) -> !x
  %x4 = stablehlo.custom_call @host(%y3) : (!x) -> !x
  %y4 = stablehlo.dot %x4, %w : (!x, !w) -> !x
  %x5 = stablehlo.custom_call @host(%y4) : (!x) -> !x
  %y5 = stablehlo.dot %x5, %w : (!x, !w) -> !x
  %x6 = stablehlo.custom_call @host(%y5) : (!x) -> !x
  %m5 = stablehlo.multiply %x6, %x6 : !x
  %g5 = stablehlo.dot %m5, %w : (!x, !w) -> !x
  %m4 = stablehlo.multiply %g5, %x5 : !x
  %g4 = stablehlo.dot %m4, %w : (!x, !w) -> !x
  %m3 = stablehlo.multiply %g4, %x4 : !x
  %g3 = stablehlo.dot %m3, %w : (!x, !w) -> !x
  %m2 = stablehlo.multiply %g3, %x3 : !x
  %g2 = stablehlo.dot %m2, %w : (!x, !w) -> !x
  %m1 = stablehlo.multiply %g2, %x2 : !x
  %g1 = stablehlo.dot %m1, %w : (!x, !w) -> !x
  %m0 = stablehlo.multiply %g1, %x1 : !x
  %g0 = stablehlo.dot %m0, %w : (!x, !w) -> !x
  return %g0 : !x
}

// -----

!x = tensor<1024x16xf32>
!w = tensor<16x16xf32>

// CHECK-LABEL: @nothing_is_saved
// CHECK-NOT: optimization_barrier
func.func @nothing_is_saved(%x: !x, %w: !w) -> !x {
  %0 = stablehlo.dot %x, %w : (!x, !w) -> !x
  %1 = stablehlo.tanh %0 : !x
  %2 = stablehlo.dot %1, %w : (!x, !w) -> !x
  return %2 : !x
}
