// RUN: bf16-opt %s --bf16-autocast='matmul=all' | FileCheck %s

!m = tensor<64x64xf32>

// CHECK-LABEL: @one_cast_serves_a_value_and_its_transpose
// CHECK: %[[X:.*]] = stablehlo.convert %arg0 : {{.*}} -> tensor<64x64xbf16>
// CHECK-NOT: stablehlo.convert
// CHECK: %[[T:.*]] = stablehlo.transpose %[[X]]
// CHECK: dot_general %[[X]], %[[T]], {{.*}} -> tensor<64x64xf32>
func.func @one_cast_serves_a_value_and_its_transpose(%x: !m) -> !m {
  %t = stablehlo.transpose %x, dims = [1, 0] : (!m) -> !m
  %0 = stablehlo.dot_general %x, %t, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %0 : !m
}

// CHECK-LABEL: @a_widened_operand_is_not_cast_back
// CHECK-NEXT: dot_general %arg0, %arg0
func.func @a_widened_operand_is_not_cast_back(%x: tensor<64x64xbf16>) -> !m {
  %wide = stablehlo.convert %x : (tensor<64x64xbf16>) -> !m
  %0 = stablehlo.dot_general %wide, %wide, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %0 : !m
}

// CHECK-LABEL: @a_transposed_product_swaps_its_operands
// CHECK: (tensor<64x8xbf16>, tensor<64x64xbf16>) -> tensor<8x64xf32>
// CHECK-NEXT: return
func.func @a_transposed_product_swaps_its_operands(%g: !m, %x: tensor<64x8xf32>) -> tensor<8x64xf32> {
  %0 = stablehlo.dot_general %g, %x, contracting_dims = [0] x [0] : (!m, tensor<64x8xf32>) -> tensor<64x8xf32>
  %1 = stablehlo.transpose %0, dims = [1, 0] : (tensor<64x8xf32>) -> tensor<8x64xf32>
  return %1 : tensor<8x64xf32>
}

// CHECK-LABEL: @a_loops_weights_are_cast_outside_it
// CHECK: stablehlo.convert %arg0
// CHECK: stablehlo.while({{.*}}) : tensor<64x64xbf16>, tensor<64x64xf32>
// CHECK: dot_general {{.*}}(tensor<64x64xbf16>, tensor<64x64xbf16>)
func.func @a_loops_weights_are_cast_outside_it(%w: !m, %x: !m, %go: tensor<i1>) -> !m {
  %0:2 = stablehlo.while(%a = %w, %b = %x) : !m, !m
  cond {
    stablehlo.return %go : tensor<i1>
  } do {
    %1 = stablehlo.dot_general %b, %a, contracting_dims = [1] x [0] : (!m, !m) -> !m
    %2 = stablehlo.tanh %1 : !m
    stablehlo.return %a, %2 : !m, !m
  }
  return %0#1 : !m
}

// CHECK-LABEL: @a_mask_saturates
// CHECK: stablehlo.clamp
// CHECK: dot_general {{.*}}xbf16>)
func.func @a_mask_saturates(%x: !m, %w: !m) -> !m {
  %lowest = stablehlo.constant dense<-3.40282347E+38> : !m
  %masked = stablehlo.add %x, %lowest : !m
  %0 = stablehlo.dot_general %masked, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %0 : !m
}
