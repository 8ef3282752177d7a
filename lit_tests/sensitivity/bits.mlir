// RUN: bf16-opt %s --bf16-pipeline='matmul=all' --split-input-file --report=json | FileCheck %s
// RUN: bf16-opt %s --bf16-upcast-softmax-xent --split-input-file | FileCheck %s --check-prefix=IR

!m = tensor<256x256xf32>
!i = tensor<256x256xi32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "bits"
func.func @an_operand(%ids: !i, %w: !m) -> !m {
  %x = stablehlo.bitcast_convert %ids : (!i) -> !m
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %0 : !m
}

// -----

!m = tensor<256x256xf32>
!i = tensor<256x256xi32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "bits"
func.func @a_result(%x: !m, %w: !m) -> !i {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.bitcast_convert %0 : (!m) -> !i
  return %1 : !i
}

// -----

!m = tensor<256x256xf32>
!i = tensor<256x256xi32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "narrowed"
// CHECK-NOT: "code": "stored-result"
func.func @an_activation(%x: !m, %w: !m) -> (!i, !m) {
  %0 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  %1 = stablehlo.tanh %0 : !m
  %2 = stablehlo.bitcast_convert %1 : (!m) -> !i
  %grad = stablehlo.dot_general %x, %1, contracting_dims = [0] x [0] : (!m, !m) -> !m
  return %2, %grad : !i, !m
}

// -----

!m = tensor<256x256xf32>
!i = tensor<256x256xi32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "bits"
// CHECK-NOT: "code": "sent-narrow"
func.func @the_wire(%ids: !i, %w: !m) -> !m {
  %0 = stablehlo.bitcast_convert %ids : (!i) -> !m
  %x = "stablehlo.all_to_all"(%0) <{split_dimension = 0 : i64, concat_dimension = 0 : i64,
    split_count = 4 : i64, replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> : (!m) -> !m
  %1 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %1 : !m
}

// -----

!m = tensor<256x256xf32>
!i = tensor<256x256xi32>

// CHECK-LABEL: "decisions"
// CHECK: "code": "narrowed"
func.func @a_random_draw_is_a_number_again(%ids: !i, %w: !m) -> !m {
  %0 = stablehlo.bitcast_convert %ids : (!i) -> !m
  %one = stablehlo.constant dense<1.0> : !m
  %x = stablehlo.subtract %0, %one : !m
  %1 = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %1 : !m
}

// -----

!h = tensor<256x256xbf16>
!u = tensor<256x256xui16>

// CHECK-LABEL: "decisions"
// CHECK: "code": "exponential"
// IR-LABEL: @a_16_bit_program
// IR: stablehlo.select {{.*}}, tensor<256x256xbf16>
func.func @a_16_bit_program(%ids: !u, %x: !h, %p: tensor<i1>) -> (!h, !u) {
  %0 = stablehlo.bitcast_convert %ids : (!u) -> !h
  %1 = stablehlo.exponential %x : !h
  %2 = stablehlo.select %p, %0, %1 : tensor<i1>, !h
  %3 = stablehlo.negate %2 : !h
  %4 = stablehlo.bitcast_convert %2 : (!h) -> !u
  return %3, %4 : !h, !u
}
