// RUN: kvpass-opt %S/Inputs/experts.mlir --shard=devices=2 | FileCheck %s --check-prefix=SHARD
// RUN: kvpass-opt %S/Inputs/experts.mlir --offload-to-kernels | FileCheck %s --check-prefix=KERNELS

// Every expert's 5 columns as 3 and 2. The bias is added once, and the choices are summed before the reduction.
// SHARD: "kvpass.expert_linear"{{.*}}kvpass.device = 0{{.*}}[3,4,3],f32>, !torch.vtensor<[3,4],f32>,
// SHARD: "kvpass.expert_linear"{{.*}}kvpass.device = 1{{.*}}[3,4,2],f32>, !torch.none,
// SHARD: "kvpass.all_reduce"{{.*}} : (!torch.vtensor<[?,4],f32>, !torch.vtensor<[?,4],f32>)
// SHARD-NOT: "kvpass.all_reduce"

// KERNELS-NOT: torch.aten.silu
// KERNELS: flow.dispatch @kernels::@expert_linear_{{.*}} -> tensor<?x2x5xf32>
// KERNELS: flow.dispatch @kernels::@expert_linear_{{.*}} -> tensor<?x2x4xf32>
