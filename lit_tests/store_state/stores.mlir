// RUN: bf16-opt %s --bf16-store-state | FileCheck %s
// RUN: bf16-opt %s --bf16-store-state='state=1 seed=0' | FileCheck %s --check-prefix=NAMED
// RUN: not bf16-opt %s --bf16-store-state='state=3' 2>&1 | FileCheck %s --check-prefix=ERROR

!v = tensor<64xf32>

// Of the two donated arguments, the scalar stays f32.
// CHECK: @main(%arg0: tensor<64xbf16> {{.*}}, %arg1: tensor<64xf32>, %arg2: tensor<f32> {{.*}}, %arg3: tensor<8xf32>, %arg4: tensor<2xui32>)
// CHECK-SAME: -> (tensor<64xbf16>, tensor<64xf32>, tensor<f32>)
// CHECK: stablehlo.subtract {{.*}} : tensor<64xf32>
// CHECK: (tensor<64xui16>) -> tensor<64xbf16>

// NAMED: @main(%arg0: tensor<64xf32> {{.*}}, %arg1: tensor<64xbf16>, {{.*}}, %arg3: tensor<8xf32>)
// ERROR: error: state names argument 3, but no result
func.func @main(%w: !v {tf.aliasing_output = 0 : i32}, %m: !v, %count: tensor<f32> {tf.aliasing_output = 2 : i32}, %unused: tensor<8xf32>) -> (!v, !v, tensor<f32>) {
  %decay = stablehlo.constant dense<0.9> : !v
  %0 = stablehlo.multiply %m, %decay : !v
  %1 = stablehlo.subtract %w, %0 : !v
  %2 = stablehlo.add %count, %count : tensor<f32>
  return %1, %0, %2 : !v, !v, tensor<f32>
}
