// RUN: bf16-opt %s --bf16-pipeline='matmul=all' --split-input-file --report=json | FileCheck %s

!m = tensor<64x64xf32>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code": "narrowed"
// CHECK: "code": "feedback"
// CHECK-NOT: "code": "narrowed"
func.func @round_a_loop(%x: !m, %w: !m, %go: tensor<i1>) -> !m {
  %0 = stablehlo.while(%s = %x) : !m
  cond {
    stablehlo.return %go : tensor<i1>
  } do {
    %y = stablehlo.dot_general %s, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
    stablehlo.return %y : !m
  }
  return %0 : !m
}

// -----

!m = tensor<64x64xf32>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code": "feedback"
// CHECK: "code": "narrowed"
// CHECK-NOT: "code": "feedback"
func.func @through_an_activation(%x: !m, %w: !m, %go: tensor<i1>) -> !m {
  %0 = stablehlo.while(%s = %x) : !m
  cond {
    stablehlo.return %go : tensor<i1>
  } do {
    %p = stablehlo.dot_general %s, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
    %y = stablehlo.tanh %p : !m
    stablehlo.return %y : !m
  }
  return %0 : !m
}

// -----

!m = tensor<64x64xf32>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code": "feedback"
// CHECK: "code": "narrowed"
// CHECK-NOT: "code": "feedback"
func.func @through_a_gate(%x: !m, %w: !m, %go: tensor<i1>) -> !m {
  %0 = stablehlo.while(%s = %x) : !m
  cond {
    stablehlo.return %go : tensor<i1>
  } do {
    %p = stablehlo.dot_general %s, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
    %g = stablehlo.logistic %p : !m
    %y = stablehlo.multiply %p, %g : !m
    stablehlo.return %y : !m
  }
  return %0 : !m
}

// -----

!m = tensor<64x64xf32>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code": "feedback"
// CHECK: "code": "narrowed"
// CHECK-NOT: "code": "feedback"
func.func @only_added_to(%x: !m, %w: !m, %go: tensor<i1>) -> !m {
  %0 = stablehlo.while(%s = %x) : !m
  cond {
    stablehlo.return %go : tensor<i1>
  } do {
    %p = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
    %y = stablehlo.add %s, %p : !m
    stablehlo.return %y : !m
  }
  return %0 : !m
}

// -----

!m = tensor<64x64xf32>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code": "narrowed"
// CHECK: "code": "feedback"
// CHECK-NOT: "code": "narrowed"
func.func @three_deep(%x: !m) -> !m {
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.dot_general %0, %0, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %2 = stablehlo.dot_general %1, %1, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %3 = stablehlo.dot_general %2, %2, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %3 : !m
}

// -----

!m = tensor<64x64xf32>

// CHECK-LABEL: "decisions"
// CHECK-NOT: "code": "feedback"
// CHECK: "code": "narrowed"
// CHECK-NOT: "code": "feedback"
func.func @linear_attention(%x: !m, %w: !m) -> !m {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.dot_general %0, %0, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %2 = stablehlo.dot_general %0, %1, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %2 : !m
}

// -----

!h = tensor<64x64xbf16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "feedback"
func.func @a_16_bit_program(%x: !h, %w: !h, %go: tensor<i1>) -> !h {
  %0 = stablehlo.while(%s = %x) : !h
  cond {
    stablehlo.return %go : tensor<i1>
  } do {
    %y = stablehlo.dot_general %s, %w, contracting_dims = [1] x [0] : (!h, !h) -> !h
    stablehlo.return %y : !h
  }
  return %0 : !h
}
