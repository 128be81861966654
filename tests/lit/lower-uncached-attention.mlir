// RUN: kvpass-opt %S/Inputs/layer.mlir --lower-uncached-attention --lower-uncached-attention | FileCheck %s
// CHECK-NOT: "kvpass.attention"
// CHECK: torch.aten.matmul
// CHECK: torch.aten.ge.Scalar
// CHECK: torch.aten.softmax.int
// CHECK: torch.aten.matmul
// CHECK-NOT: "kvpass.attention"

// RUN: kvpass-opt %S/Inputs/layer.mlir --inject-kv-cache --lower-uncached-attention | FileCheck %s --check-prefix=CACHED
// CACHED: "kvpass.attention"
// CACHED-NOT: torch.aten.softmax.int

// RUN: not kvpass-opt %S/Inputs/layer.mlir --shard="devices=3 split=tokens" --lower-uncached-attention 2>&1 \
// RUN:   | FileCheck %s --check-prefix=NEEDS-CACHE
// NEEDS-CACHE: error: attention that is split by tokens needs a cache
