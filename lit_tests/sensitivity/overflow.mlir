// RUN: bf16-opt %s --bf16-pipeline='matmul=all' --split-input-file --report=json | FileCheck %s

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "overflow"
func.func @a_mask_on_the_wire(%x: !m) -> !m {
  %mask = stablehlo.constant dense<-3.4028234E+38> : !m
  %0 = stablehlo.add %x, %mask : !m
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
// CHECK: "code": "sent-narrow"
func.func @a_mask_that_fits(%x: !m) -> !m {
  %mask = stablehlo.constant dense<-1.0E+30> : !m
  %0 = stablehlo.add %x, %mask : !m
  %1 = "stablehlo.all_reduce"(%0) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %total = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %total : tensor<f32>
  }) : (!m) -> !m
  return %1 : !m
}
