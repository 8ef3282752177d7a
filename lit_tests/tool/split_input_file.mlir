// RUN: not bf16-opt %s --split-input-file 2> %t.err | FileCheck %s
// RUN: FileCheck %s --check-prefix=ERROR < %t.err

// CHECK-LABEL: @before_the_error
func.func @before_the_error(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}

// -----

func.func @invalid(%x: tensor<f32>) -> tensor<f32> {
  // ERROR: split_input_file.mlir:13:10: error: use of undeclared SSA value name
  return %y : tensor<f32>
}

// -----

// CHECK-LABEL: @after_the_error
func.func @after_the_error(%x: tensor<f32>) -> tensor<f32> {
  return %x : tensor<f32>
}
