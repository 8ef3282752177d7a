// RUN: bf16-opt %s --bf16-upcast-softmax-xent --split-input-file --report=json | FileCheck %s

!h = tensor<256x256xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "long-sum"
func.func @a_long_sum(%x: !h) -> tensor<256xbf16> {
  %zero = stablehlo.constant dense<0.0> : tensor<bf16>
  %0 = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0] : (!h, tensor<bf16>) -> tensor<256xbf16>
  return %0 : tensor<256xbf16>
}

// -----

!m = tensor<256x256xf32>
!h = tensor<256x256xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "statistic"
func.func @a_statistic(%x: !h) -> tensor<256xf32> {
  %0 = stablehlo.multiply %x, %x : !h
  %1 = stablehlo.convert %0 : (!h) -> !m
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %2 = stablehlo.reduce(%1 init: %zero) applies stablehlo.add across dimensions = [0] : (!m, tensor<f32>) -> tensor<256xf32>
  return %2 : tensor<256xf32>
}

// -----

!h = tensor<256x256xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "accumulator"
func.func @a_loop_that_only_adds(%x: !h, %go: tensor<i1>) -> !h {
  %zero = stablehlo.constant dense<0.0> : !h
  %last = stablehlo.while(%carry = %zero) : !h
  cond {
    stablehlo.return %go : tensor<i1>
  } do {
    %new = stablehlo.add %carry, %x : !h
    stablehlo.return %new : !h
  }
  return %last : !h
}

// -----

!h = tensor<256x256xbf16>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code"
func.func @one_addition(%x: !h, %y: !h) -> !h {
  %0 = stablehlo.add %x, %y : !h
  return %0 : !h
}
