// RUN: kvpass-opt %S/Inputs/experts.mlir --lower-experts --lower-experts | FileCheck %s

// CHECK-NOT: "kvpass.expert_linear"
// CHECK: call @expert_linear_0
// CHECK: call @expert_linear_1
// The weights are indexed where they are read: nothing is made of their size.
// CHECK-NOT: tensor<?x2x10x4xf32>
// CHECK: tensor.extract %{{.*}} : tensor<3x10x4xf32>
// CHECK: tensor.extract %{{.*}} : tensor<3x4x5xf32>
// CHECK: tensor.extract %{{.*}} : tensor<3x4xf32>
