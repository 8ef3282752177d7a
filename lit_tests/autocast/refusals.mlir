// RUN: bf16-opt %s --bf16-autocast='keep=nothing' --split-input-file --report=json | FileCheck %s

!h = tensor<256x256xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "already-narrow"
// CHECK: "code": "unmatched-keep"
func.func @bf16_operands(%x: !h) -> !h {
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : (!h, !h) -> !h
  return %0 : !h
}

// -----

// CHECK-LABEL: "decisions"
// CHECK: "code": "not-f32"
func.func @f64_operands(%x: tensor<8x8xf64>) -> tensor<8x8xf64> {
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : (tensor<8x8xf64>, tensor<8x8xf64>) -> tensor<8x8xf64>
  return %0 : tensor<8x8xf64>
}

// -----

// CHECK-LABEL: "decisions"
// CHECK: "code": "too-short"
func.func @a_short_contraction(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  return %0 : tensor<4x4xf32>
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "no-gain"
func.func @a_vector(%x: !m, %v: tensor<256xf32>) -> tensor<256xf32> {
  %0 = stablehlo.dot %x, %v : (!m, tensor<256xf32>) -> tensor<256xf32>
  return %0 : tensor<256xf32>
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "custom-kernel"
func.func @a_kernel(%x: !m) -> !m {
  %0 = stablehlo.custom_call @tpu_custom_call(%x) : (!m) -> !m
  return %0 : !m
}
