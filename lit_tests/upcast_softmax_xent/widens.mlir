// RUN: bf16-opt %s --bf16-upcast-softmax-xent | FileCheck %s
// RUN: bf16-opt %s --bf16-upcast-softmax-xent='widen_results=true' | FileCheck %s --check-prefix=WIDE

!m = tensor<64x64xbf16>
!v = tensor<64xbf16>

// CHECK-LABEL: @a_matmul_hands_over_its_accumulator
// CHECK: (tensor<64x64xbf16>, tensor<64x64xbf16>) -> tensor<64x64xf32>
// CHECK: stablehlo.exponential {{.*}} : tensor<64x64xf32>
// CHECK: stablehlo.log {{.*}} : tensor<64xf32>
// CHECK-NEXT: stablehlo.convert {{.*}} -> tensor<64xbf16>
// WIDE: @a_matmul_hands_over_its_accumulator({{.*}}) -> tensor<64xf32>
func.func @a_matmul_hands_over_its_accumulator(%x: !m) -> !v {
  %zero = stablehlo.constant dense<0.0> : tensor<bf16>
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.exponential %0 : !m
  %2 = stablehlo.reduce(%1 init: %zero) applies stablehlo.add across dimensions = [1] : (!m, tensor<bf16>) -> !v
  %3 = stablehlo.log %2 : !v
  return %3 : !v
}

// CHECK-LABEL: @a_result_that_the_program_widens_is_never_rounded
// CHECK: %[[LOG:.*]] = stablehlo.log {{.*}} : tensor<64xf32>
// CHECK-NEXT: return %[[LOG]]
func.func @a_result_that_the_program_widens_is_never_rounded(%x: !v) -> tensor<64xf32> {
  %0 = stablehlo.log %x : !v
  %1 = stablehlo.convert %0 : (!v) -> tensor<64xf32>
  return %1 : tensor<64xf32>
}

// CHECK-LABEL: @an_accumulator
// CHECK: stablehlo.while({{.*}}) : tensor<64xf32>
func.func @an_accumulator(%term: !v, %go: tensor<i1>) -> !v {
  %zero = stablehlo.constant dense<0.0> : !v
  %0 = stablehlo.while(%total = %zero) : !v
  cond {
    stablehlo.return %go : tensor<i1>
  } do {
    %1 = stablehlo.add %total, %term : !v
    stablehlo.return %1 : !v
  }
  return %0 : !v
}

// CHECK-LABEL: @an_op_with_no_bf16_kernel
// CHECK: stablehlo.cholesky {{.*}} : tensor<64x64xf32>
func.func @an_op_with_no_bf16_kernel(%x: !m) -> !m {
  %0 = stablehlo.cholesky %x, lower = true : !m
  return %0 : !m
}
