// RUN: kvpass-opt %S/Inputs/layer.mlir --inject-rows --inject-rows | FileCheck %s

// All tokens reach the cache. From there on, only the wanted rows are computed, of the residual too.
// CHECK: %arg2: !torch.vtensor<[?],si64> {kvpass.role = "rows"})
// CHECK-NOT: index_select
// CHECK: "kvpass.attention"
// CHECK: %[[ROW:[^ ]*]] = torch.aten.view
// CHECK: %[[WANTED:[^ ]*]] = torch.aten.index_select %[[ROW]], %{{[^ ]*}}, %arg2
// CHECK: torch.aten.linear %[[WANTED]]
// CHECK: %[[RESIDUAL:[^ ]*]] = torch.aten.index_select %arg0, %{{[^ ]*}}, %arg2
// CHECK: torch.aten.add.Tensor %[[RESIDUAL]]
// CHECK-NOT: index_select

// RUN: not kvpass-opt %S/Inputs/layer.mlir --shard=devices=2 --inject-rows 2>&1 | FileCheck %s --check-prefix=LATE
// LATE: error: the module is already sharded
