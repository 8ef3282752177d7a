// RUN: bf16-opt %s --bf16-pipeline='matmul=all' --split-input-file --report=json | FileCheck %s

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "counts"
func.func @a_sum_of_masks(%mask: tensor<256x256xi1>) -> !m {
  %0 = stablehlo.convert %mask : (tensor<256x256xi1>) -> !m
  %1 = "stablehlo.all_reduce"(%0) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %total = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %total : tensor<f32>
  }) : (!m) -> !m
  return %1 : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "narrowed"
func.func @a_mask_as_an_operand(%mask: tensor<256x256xi1>, %w: !m) -> !m {
  %x = stablehlo.convert %mask : (tensor<256x256xi1>) -> !m
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %0 : !m
}
