// RUN: bf16-opt %s --bf16-fit-memory='target=cpu memory-budget=min' --split-input-file | FileCheck %s

!x = tensor<64x16xf32>
!row = tensor<1x64x16xf32>
!stack = tensor<100x64x16xf32>
!i = tensor<i32>

// CHECK-LABEL: @a_long_scan_saves_every_tenth_carry
// CHECK-NOT: 100x64x16
// CHECK: stablehlo.while{{.*}} tensor<11x64x16xf32>
// CHECK: stablehlo.while{{.*}} tensor<10x64x16xf32>
// CHECK: stablehlo.tanh
// CHECK-NOT: 100x64x16
func.func @a_long_scan_saves_every_tenth_carry(%x: !x) -> !x {
  %zero = stablehlo.constant dense<0> : !i
  %one = stablehlo.constant dense<1> : !i
  %last = stablehlo.constant dense<99> : !i
  %end = stablehlo.constant dense<100> : !i
  %blank = stablehlo.constant dense<0.0> : !stack
  %forward:3 = stablehlo.while(%t = %zero, %h = %x, %saved = %blank) : !i, !x, !stack
  cond {
    %0 = stablehlo.compare LT, %t, %end : (!i, !i) -> tensor<i1>
    stablehlo.return %0 : tensor<i1>
  } do {
    %0 = stablehlo.tanh %h : !x
    %1 = stablehlo.reshape %0 : (!x) -> !row
    %2 = stablehlo.dynamic_update_slice %saved, %1, %t, %zero, %zero : (!stack, !row, !i, !i, !i) -> !stack
    %3 = stablehlo.add %t, %one : !i
    stablehlo.return %3, %0, %2 : !i, !x, !stack
  }
  %backward:3 = stablehlo.while(%t = %zero, %g = %forward#1, %saved = %forward#2) : !i, !x, !stack
  cond {
    %0 = stablehlo.compare LT, %t, %end : (!i, !i) -> tensor<i1>
    stablehlo.return %0 : tensor<i1>
  } do {
    %0 = stablehlo.subtract %last, %t : !i
    %1 = stablehlo.dynamic_slice %saved, %0, %zero, %zero, sizes = [1, 64, 16] : (!stack, !i, !i, !i) -> !row
    %2 = stablehlo.reshape %1 : (!row) -> !x
    %3 = stablehlo.multiply %g, %2 : !x
    %4 = stablehlo.add %t, %one : !i
    stablehlo.return %4, %3, %saved : !i, !x, !stack
  }
  return %backward#1 : !x
}

// -----

!x = tensor<64x16xf32>
!row = tensor<1x64x16xf32>
!stack = tensor<100x64x16xf32>
!i = tensor<i32>

// CHECK-LABEL: @a_scan_with_a_callback_keeps_its_stack
// CHECK: stablehlo.custom_call
// CHECK: stablehlo.dynamic_slice {{.*}}100x64x16
// CHECK-NOT: stablehlo.custom_call
func.func @a_scan_with_a_callback_keeps_its_stack(%x: !x) -> !x {
  %zero = stablehlo.constant dense<0> : !i
  %one = stablehlo.constant dense<1> : !i
  %last = stablehlo.constant dense<99> : !i
  %end = stablehlo.constant dense<100> : !i
  %blank = stablehlo.constant dense<0.0> : !stack
  %forward:3 = stablehlo.while(%t = %zero, %h = %x, %saved = %blank) : !i, !x, !stack
  cond {
    %0 = stablehlo.compare LT, %t, %end : (!i, !i) -> tensor<i1>
    stablehlo.return %0 : tensor<i1>
  } do {
    %0 = stablehlo.custom_call @host(%h) : (!x) -> !x
    %1 = stablehlo.reshape %0 : (!x) -> !row
    %2 = stablehlo.dynamic_update_slice %saved, %1, %t, %zero, %zero : (!stack, !row, !i, !i, !i) -> !stack
    %3 = stablehlo.add %t, %one : !i
    stablehlo.return %3, %0, %2 : !i, !x, !stack
  }
  %backward:3 = stablehlo.while(%t = %zero, %g = %forward#1, %saved = %forward#2) : !i, !x, !stack
  cond {
    %0 = stablehlo.compare LT, %t, %end : (!i, !i) -> tensor<i1>
    stablehlo.return %0 : tensor<i1>
  } do {
    %0 = stablehlo.subtract %last, %t : !i
    %1 = stablehlo.dynamic_slice %saved, %0, %zero, %zero, sizes = [1, 64, 16] : (!stack, !i, !i, !i) -> !row
    %2 = stablehlo.reshape %1 : (!row) -> !x
    %3 = stablehlo.multiply %g, %2 : !x
    %4 = stablehlo.add %t, %one : !i
    stablehlo.return %4, %3, %saved : !i, !x, !stack
  }
  return %backward#1 : !x
}
