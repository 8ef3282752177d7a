// RUN: bf16-opt %s --bf16-fit-memory='target=cpu memory-budget=min' -o %t.once
// RUN: FileCheck %s < %t.once
// RUN: bf16-opt %t.once --bf16-fit-memory='target=cpu memory-budget=min' | diff %t.once -
// RUN: bf16-opt %s --bf16-fit-memory='target=cpu memory-budget=1GiB' | FileCheck %s --check-prefix=ROOM
// RUN: bf16-opt %s --bf16-fit-memory='target=cpu memory-budget=1KiB' --report | FileCheck %s --check-prefix=OVER
// RUN: not bf16-opt %s --bf16-fit-memory='memory-budget=lots' 2>&1 | FileCheck %s --check-prefix=BAD

// ROOM-NOT: optimization_barrier
// OVER: budget of 1.0 KiB cannot be met: the least that is possible is
// BAD: memory_budget cannot be 'lots'; use a size like '12GiB'

!x = tensor<1024x16xf32>
!w = tensor<16x16xf32>

// CHECK-LABEL: @the_first_layers_run_again_behind_a_barrier
// CHECK: stablehlo.multiply
// CHECK: %[[TIED:[0-9]+]]:3 = stablehlo.optimization_barrier {bf16lower.paced = true} {{.*}}%arg0
// CHECK-NEXT: stablehlo.dot %[[TIED]]#1, %[[TIED]]#2
// CHECK: stablehlo.tanh
func.func @the_first_layers_run_again_behind_a_barrier(%x0: !x, %w: !w) -> !x {
  %y0 = stablehlo.dot %x0, %w : (!x, !w) -> !x
  %x1 = stablehlo.tanh %y0 : !x
  %y1 = stablehlo.dot %x1, %w : (!x, !w) -> !x
  %x2 = stablehlo.tanh %y1 : !x
  %y2 = stablehlo.dot %x2, %w : (!x, !w) -> !x
  %x3 = stablehlo.tanh %y2 : !x
  %y3 = stablehlo.dot %x3, %w : (!x, !w) -> !x
  %x4 = stablehlo.tanh %y3 : !x
  %y4 = stablehlo.dot %x4, %w : (!x, !w) -> !x
  %x5 = stablehlo.tanh %y4 : !x
  %y5 = stablehlo.dot %x5, %w : (!x, !w) -> !x
  %x6 = stablehlo.tanh %y5 : !x
  %y6 = stablehlo.dot %x6, %w : (!x, !w) -> !x
  %x7 = stablehlo.tanh %y6 : !x
  %y7 = stablehlo.dot %x7, %w : (!x, !w) -> !x
  %x8 = stablehlo.tanh %y7 : !x
  %y8 = stablehlo.dot %x8, %w : (!x, !w) -> !x
  %x9 = stablehlo.tanh %y8 : !x
  %y9 = stablehlo.dot %x9, %w : (!x, !w) -> !x
  %x10 = stablehlo.tanh %y9 : !x
  %m9 = stablehlo.multiply %x10, %x10 : !x
  %g9 = stablehlo.dot %m9, %w : (!x, !w) -> !x
  %m8 = stablehlo.multiply %g9, %x9 : !x
  %g8 = stablehlo.dot %m8, %w : (!x, !w) -> !x
  %m7 = stablehlo.multiply %g8, %x8 : !x
  %g7 = stablehlo.dot %m7, %w : (!x, !w) -> !x
  %m6 = stablehlo.multiply %g7, %x7 : !x
  %g6 = stablehlo.dot %m6, %w : (!x, !w) -> !x
  %m5 = stablehlo.multiply %g6, %x6 : !x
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
