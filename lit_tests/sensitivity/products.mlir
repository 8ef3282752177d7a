// RUN: bf16-opt %s --split-input-file --bf16-autocast=target=gpu --bf16-upcast-softmax-xent | FileCheck %s

// Both products are of one array's entries.
// CHECK-LABEL: @determinant
// CHECK-NOT: bf16>
func.func @determinant(%x: tensor<64x32xf32>, %w: tensor<32x3xf32>) -> tensor<64x1xf32> {
  %m = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<64x32xf32>, tensor<32x3xf32>) -> tensor<64x3xf32>
  %a = stablehlo.slice %m [0:64, 0:1] : (tensor<64x3xf32>) -> tensor<64x1xf32>
  %b = stablehlo.slice %m [0:64, 1:2] : (tensor<64x3xf32>) -> tensor<64x1xf32>
  %c = stablehlo.slice %m [0:64, 2:3] : (tensor<64x3xf32>) -> tensor<64x1xf32>
  %0 = stablehlo.multiply %a, %c : tensor<64x1xf32>
  %1 = stablehlo.multiply %b, %b : tensor<64x1xf32>
  %2 = stablehlo.subtract %0, %1 : tensor<64x1xf32>
  return %2 : tensor<64x1xf32>
}

// -----

// CHECK-LABEL: @explained_square
// CHECK-NOT: bf16>
func.func @explained_square(%y: tensor<64x16xf32>, %z: tensor<64x16xf32>, %w: tensor<16x16xf32>) -> tensor<16x16xf32> {
  %yy = stablehlo.dot_general %y, %y, contracting_dims = [0] x [0] : (tensor<64x16xf32>, tensor<64x16xf32>) -> tensor<16x16xf32>
  %zy = stablehlo.dot_general %z, %y, contracting_dims = [0] x [0] : (tensor<64x16xf32>, tensor<64x16xf32>) -> tensor<16x16xf32>
  %0 = stablehlo.dot_general %w, %zy, contracting_dims = [1] x [0] : (tensor<16x16xf32>, tensor<16x16xf32>) -> tensor<16x16xf32>
  %1 = stablehlo.subtract %yy, %0 : tensor<16x16xf32>
  return %1 : tensor<16x16xf32>
}

// -----

// A rotation's products are of two arrays.
// CHECK-LABEL: @rotation
// CHECK: stablehlo.dot_general {{.*}}(tensor<64x32xbf16>, tensor<32x2xbf16>)
func.func @rotation(%x: tensor<64x32xf32>, %w: tensor<32x2xf32>, %cos: tensor<64x1xf32>, %sin: tensor<64x1xf32>) -> tensor<64x1xf32> {
  %m = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : (tensor<64x32xf32>, tensor<32x2xf32>) -> tensor<64x2xf32>
  %a = stablehlo.slice %m [0:64, 0:1] : (tensor<64x2xf32>) -> tensor<64x1xf32>
  %b = stablehlo.slice %m [0:64, 1:2] : (tensor<64x2xf32>) -> tensor<64x1xf32>
  %0 = stablehlo.multiply %a, %cos : tensor<64x1xf32>
  %1 = stablehlo.multiply %b, %sin : tensor<64x1xf32>
  %2 = stablehlo.subtract %0, %1 : tensor<64x1xf32>
  return %2 : tensor<64x1xf32>
}
