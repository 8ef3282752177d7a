// RUN: bf16-opt %s --bf16-pipeline='matmul=all' --split-input-file --report=json | FileCheck %s

!m = tensor<256x256xf32>
!i = tensor<256x256xi32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "positions"
func.func @positions(%ids: !i, %w: !m) -> !m {
  %x = stablehlo.convert %ids : (!i) -> !m
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %0 : !m
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "narrowed"
func.func @positions_that_fit(%w: !m) -> !m {
  %x = stablehlo.iota dim = 0 : !m
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %0 : !m
}

// -----

!m = tensor<256x256xf32>
!i = tensor<256x256xi32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "integer"
func.func @an_index(%x: !m, %w: !m) -> !i {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.convert %0 : (!m) -> !i
  return %1 : !i
}

// -----

!m = tensor<256x256xf32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "narrowed"
// CHECK: "code": "stepwise"
func.func @a_floor(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.floor %0 : !m
  %grad = stablehlo.dot_general %x, %1, contracting_dims = [0] x [0] : (!m, !m) -> !m
  return %grad : !m
}

// -----

!h = tensor<256x256xbf16>
!i = tensor<256x256xi32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "integer"
func.func @a_16_bit_index(%x: !h, %y: !h) -> !i {
  %0 = stablehlo.multiply %x, %y : !h
  %1 = stablehlo.convert %0 : (!h) -> !i
  return %1 : !i
}

// -----

!m = tensor<64x64xf32>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code": "integer"
// CHECK: "code": "narrowed"
// CHECK-NOT: "code": "integer"
func.func @pixels(%x: !m, %w: !m) -> tensor<64x64xui8> {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.convert %0 : (!m) -> tensor<64x64xui8>
  return %1 : tensor<64x64xui8>
}
