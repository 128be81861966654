// RUN: kvpass-opt %S/Inputs/layer.mlir --inject-kv-cache=context=50 --offload-to-kernels=arch=portable | FileCheck %s

// A page has 64 tokens of 2 KV heads, each with a key and a value of 2.
// CHECK: util.global private mutable @cache.0 {{.*}} : tensor<?x512xf16>
// CHECK-LABEL: func.func @layer
// Q, K and V are one projection. A packed row is one chunk of floats, and its place.
// CHECK: %[[PACKED:[^ ]*]] = flow.dispatch @kernels::@pack_inputs_{{.*}} -> tensor<1x?x1096xi8>
// CHECK: %[[ROWS:[^ ]*]] = torch_c.from_builtin_tensor %[[PACKED]]
// CHECK: %[[BOUND:[^ ]*]] = torch_c.to_builtin_tensor %[[ROWS]]
// CHECK: flow.dispatch @kernels::@linear_{{.*}}%[[BOUND]]{{.*}} -> tensor<1x?x16xf32>
// CHECK: %[[WRITTEN:[^ :]*]]:2 = flow.dispatch @kernels::@write_cache_{{.*}} %pages.table, %cache.0{{.*}} -> (tensor<1280xf32>, %cache.0{%pages.count.0})
// CHECK: util.global.store %[[WRITTEN]]#1, @cache.0
// CHECK: flow.dispatch @kernels::@attend_{{.*}}%[[WRITTEN]]#1
// The residuals and the activation fuse into the four other projections.
// CHECK-NOT: torch.aten.{{add|relu|linear|matmul}}
// CHECK: flow.dispatch @kernels::@linear_{{.*}} -> tensor<1x?x5xf32>
// CHECK-NOT: torch.aten.{{add|relu|linear|matmul}}
// CHECK: flow.dispatch @kernels::@linear_{{.*}} -> tensor<1x?x7xf32>
// CHECK-NOT: torch.aten.{{add|relu|linear|matmul}}
// CHECK: flow.dispatch @kernels::@linear_{{.*}} -> tensor<1x?x5xf32>
// CHECK-NOT: torch.aten.{{add|relu|linear|matmul}}
// CHECK: flow.dispatch @kernels::@linear_{{.*}} -> tensor<1x?x9xf32>
// CHECK: path = "portable.o"
// A few tokens take fewer rounds of workgroups.
// CHECK: stream.executable.export {{.*}} workgroups(%[[WORKERS:.*]]: index, %[[TOKENS:.*]]: index)
// CHECK: %[[IS_SHORT:.*]] = arith.cmpi ule, %[[TOKENS]], %c32
// CHECK: %[[ROUNDS:.*]] = arith.select %[[IS_SHORT]], %c4, %c7
// CHECK: arith.muli %[[WORKERS]], %[[ROUNDS]]
// A kernel takes one struct.
// CHECK: func.func private @kvpass_linear(memref<{{[0-9]+}}xi64>)
// CHECK-LABEL: func.func @linear_
// CHECK: %[[STRUCT:[^ ]*]] = memref.alloca()
// CHECK: call @kvpass_linear(%[[STRUCT]])

// RUN: kvpass-opt %S/Inputs/layer.mlir --offload-to-kernels 2>&1 | FileCheck %s --check-prefix=UNCACHED
// UNCACHED: no kernel takes kvpass.attention

// RUN: kvpass-opt %S/Inputs/layer.mlir --inject-kv-cache=context=50 --offload-to-kernels=target=vulkan \
// RUN:   | FileCheck %s --check-prefix=VULKAN
// The same calls, of kernels that are MLIR and never hold an f16.
// VULKAN-NOT: @pack_inputs_
// VULKAN: flow.dispatch @attend_{{[0-9]+}}::@attend_
// VULKAN: stream.executable private @write_cache_
// VULKAN: memref<?xi16>
// VULKAN-NOT: f16

// RUN: not kvpass-opt %S/Inputs/layer.mlir --offload-to-kernels=target=cuda 2>&1 | FileCheck %s --check-prefix=CUDA
// CUDA: error: on a GPU, attention needs a cache
