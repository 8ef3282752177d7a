// RUN: bf16-opt %s --bf16-autocast | FileCheck %s

!m = tensor<256x256xf32>

// CHECK-LABEL: @a_weight_is_cast_once_it_is_on_the_device
// CHECK: %[[W:.*]] = stablehlo.custom_call @annotate_device_placement(%arg1)
// CHECK: stablehlo.convert %[[W]]
func.func @a_weight_is_cast_once_it_is_on_the_device(%x: !m, %w: !m {mhlo.memory_kind = "pinned_host"}) -> !m {
  %0 = stablehlo.custom_call @annotate_device_placement(%w) {has_side_effect = true, mhlo.frontend_attributes = {_xla_buffer_placement = "device"}} : (!m) -> !m
  %1 = stablehlo.dot_general %x, %0, contracting_dims = [1] x [0] : (!m, !m) -> !m
  return %1 : !m
}
