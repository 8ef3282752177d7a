// A sum over four GPUs becomes their own bf16 all-reduce. On other targets, and over more devices,
// it becomes an all-to-all in 16 bits, an addition in f32, and an all-gather in 16 bits.
module attributes {mhlo.num_replicas = 4 : i32} {
  func.func @main(%x: tensor<65536xf32>) -> tensor<65536xf32> {
    %0 = "stablehlo.all_reduce"(%x) <{replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>}> ({
    ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %sum = stablehlo.add %a, %b : tensor<f32>
      stablehlo.return %sum : tensor<f32>
    }) : (tensor<65536xf32>) -> tensor<65536xf32>
    return %0 : tensor<65536xf32>
  }
}
