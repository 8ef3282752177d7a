// RUN: bf16-opt %s --bf16-upcast-softmax-xent | FileCheck %s

!m = tensor<64x64xf32>
!h = tensor<64x64xbf16>

// CHECK-LABEL: @back_to_the_accumulator
// CHECK: dot_general {{.*}} -> tensor<64x64xf32>
// CHECK-NOT: convert
// CHECK: return
func.func @back_to_the_accumulator(%x: !h, %w: !h) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!h, !h) -> !h
  %1 = stablehlo.convert %0 : (!h) -> !m
  %2 = stablehlo.exponential %1 : !m
  return %2 : !m
}

// CHECK-LABEL: @back_to_the_table
// CHECK: stablehlo.sine %arg0 : tensor<64x64xf32>
func.func @back_to_the_table(%table: !m) -> !h {
  %0 = stablehlo.convert %table : (!m) -> !h
  %1 = stablehlo.sine %0 : !h
  return %1 : !h
}

// CHECK-LABEL: @a_returned_cast_stays
// CHECK: stablehlo.convert %arg0
// CHECK-NOT: stablehlo.sine %arg0
// CHECK: return
func.func @a_returned_cast_stays(%table: !m) -> (!h, !h) {
  %0 = stablehlo.convert %table : (!m) -> !h
  %1 = stablehlo.sine %0 : !h
  return %0, %1 : !h, !h
}


// CHECK-LABEL: @a_difference_of_two_rounded_values_is_no_deliberate_rounding
// CHECK: stablehlo.reverse %arg0
func.func @a_difference_of_two_rounded_values_is_no_deliberate_rounding(%x: !m) -> !m {
  %0 = stablehlo.convert %x : (!m) -> !h
  %1 = stablehlo.convert %0 : (!h) -> !m
  %2 = stablehlo.reverse %1, dims = [1] : !m
  %3 = stablehlo.subtract %1, %2 : !m
  %4 = stablehlo.sine %3 : !m
  return %4 : !m
}
